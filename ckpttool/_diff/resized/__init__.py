"""Position embeddings and tables of relative positions, for inputs of another size."""
