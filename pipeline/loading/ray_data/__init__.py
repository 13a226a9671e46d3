"""The Ray Data loader."""
