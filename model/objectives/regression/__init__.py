"""Regression: a squared error on each image's numbers."""
