"""The GPU path, on a machine that has torch but no Ray, MLflow, pydantic or network."""
