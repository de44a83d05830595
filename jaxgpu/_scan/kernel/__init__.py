"""From a cell to a CUDA kernel for one GPU. The pieces that it is built from are in cc/scan."""
