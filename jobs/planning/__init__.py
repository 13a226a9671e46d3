"""What can be said of a job before it runs: its cost, its speed and its batches."""
