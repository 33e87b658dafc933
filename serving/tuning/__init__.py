"""Trains a LoRA adapter on the weights that an engine serves."""
