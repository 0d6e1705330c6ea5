"""Compiling at run time: the cache on disk, the compilers, and loading what they make."""
