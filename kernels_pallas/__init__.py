"""Paged attention: Mosaic GPU kernels, a plain-XLA reference, and the choice between them."""
