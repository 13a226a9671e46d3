"""Images from folders, archives and Parquet into shuffled shards."""
