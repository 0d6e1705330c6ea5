"""The operators: they choose a path, allocate for it, and tie it into autograd and `torch.library`."""
