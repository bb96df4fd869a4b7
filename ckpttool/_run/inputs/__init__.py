"""What a model is given: batches of the user's, and ones that are made up."""
