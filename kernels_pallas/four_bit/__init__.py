"""Matmuls with 4-bit weights: their interface, XLA reference and test cases."""
