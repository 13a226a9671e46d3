"""Vision Transformers at scale: WebDataset shards in, Ray Train workers, MLflow out."""

__version__ = "0.1.0"
