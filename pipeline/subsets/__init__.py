"""A dataset's `only`, `except` and `where`. The driver works each out once, and stores it as a mask."""
