"""The code that each worker runs for a task: training, saving and scoring."""
