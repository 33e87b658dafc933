"""The tiled matrix product that the FP8 and grouped kernels share."""
