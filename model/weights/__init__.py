"""Stored weights: ours and other libraries', in and out."""
