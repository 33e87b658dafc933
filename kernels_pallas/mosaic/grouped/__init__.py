"""Grouped products in Pallas's Mosaic GPU backend."""
