"""Splits a model's reply into text, reasoning and tool calls as it arrives. Every API only formats these events.

A format is read by a generator, written as if it had the whole reply, which yields when its `Reader` needs more. So a
streamed reply and a whole one take the same path. `registry.py` lists the formats, and `reply_format.py` runs them.
"""
