"""From a job file's text to its trials."""
