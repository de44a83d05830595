"""`scan` and `fuse_scans`: a compiler from the step of a loop to one persistent kernel."""
