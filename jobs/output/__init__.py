"""The files of a job's output, which the driver and workers write, and MLflow's mirror and reports read."""
