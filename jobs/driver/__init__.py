"""The process that owns an output, and keeps workers at its trials."""
