"""The checks of a node's software and cards, which both `run` and `doctor` make."""
