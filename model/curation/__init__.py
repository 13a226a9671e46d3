"""The methods that clean a collection, as functions of embeddings and pixels."""
