"""MLflow as a mirror of a job's output folder."""

UI_PORT = 5000
