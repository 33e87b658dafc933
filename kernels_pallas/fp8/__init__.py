"""Matrix products with FP8 weights."""
