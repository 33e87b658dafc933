"""Offline benchmarks, set against what the machine can do."""
