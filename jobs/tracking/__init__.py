"""MLflow as a mirror of a job's output folder."""
