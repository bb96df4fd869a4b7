"""Tensors as records of a dtype, a shape and a byte range, whose data is read on demand."""
