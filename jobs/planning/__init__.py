"""A job's cost, speed and batches, worked out before it runs."""
