"""Where things run and lie."""
