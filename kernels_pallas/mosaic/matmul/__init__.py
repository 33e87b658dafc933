"""The tiled matmul that the FP8, 4-bit, grouped and skinny kernels are built on."""
