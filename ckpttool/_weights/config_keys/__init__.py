"""Whether `from_pretrained` would find its keys in a folder, judged without importing it."""
