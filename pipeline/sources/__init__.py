"""Shards and labels as other tools write them: finding them, and reading their members."""
