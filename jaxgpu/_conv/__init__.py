"""Two-dimensional convolution, as a product that gathers its left operand."""
