"""From an image's bytes to a square of uint8 pixels."""
