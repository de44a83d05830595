"""The bridge to the kernels: loading them, calling them, and making primitives of them."""
