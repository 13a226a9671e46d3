"""The `curate` stage on the workers. `run.py` has its steps in order."""
