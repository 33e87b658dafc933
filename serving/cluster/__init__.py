"""Engines in processes of their own, on one host or many, and what watches them. Only a worker imports JAX."""
