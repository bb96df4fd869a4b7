"""Finding which tensors of one side are which of the other: by values, or by names and order."""
