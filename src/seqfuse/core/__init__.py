"""What every other layer shares: the expression graph, the contract between operator and paths, and cuBLAS."""
