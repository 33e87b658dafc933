"""Products with FP8 weights in Pallas's Mosaic GPU backend."""
