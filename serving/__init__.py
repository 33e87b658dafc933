"""Requests in, tokens and text out: the scheduler, the engine, and the ways to call it."""
