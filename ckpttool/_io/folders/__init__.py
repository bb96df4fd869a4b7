"""A model's folder: which file holds the weights, its config and tokenizer, and writing one."""
