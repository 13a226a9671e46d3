"""A dataset's index: where each sample lies, and its labels."""
