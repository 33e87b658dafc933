"""Quantized linear layers, the configs that ask for them, and the packings that checkpoints store them in."""
