"""Finding what `nn.DataParallel` would break, without a GPU. It leans on torch's private names."""
