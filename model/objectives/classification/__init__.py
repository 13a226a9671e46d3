"""Classification: a loss on each image's labels."""
