"""Flax NNX models and their checkpoints. Nothing here knows of requests."""
