"""Networks, weights and the training step."""
