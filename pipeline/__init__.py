"""Shards in, augmented batches out."""
