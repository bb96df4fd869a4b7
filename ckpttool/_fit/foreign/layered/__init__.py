"""What Keras and Flax share: layers whose kernels end in (in, out), under names of their own."""
