"""Matrix products. A call passes through api and broadcast to op, then ffi.gemm or reference."""
