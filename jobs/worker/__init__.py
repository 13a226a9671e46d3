"""What each worker does with a task: train, save and score."""
