"""Finding which of the old weights each new weight is, by running both models."""
