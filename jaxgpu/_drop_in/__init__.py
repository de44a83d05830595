"""The ops under JAX's own signatures, and the transformation that puts them into any function."""
