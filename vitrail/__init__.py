"""Vitrail trains vision backbones from labels, captions or neither, on one machine or on a Ray cluster."""

__version__ = "0.1.0"
