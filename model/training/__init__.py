"""The step, optimisers, parallelism and checkpoints."""
