"""Job files, and what runs them."""
