"""Turns sampled token ids into what users get back: text and logprobs."""
