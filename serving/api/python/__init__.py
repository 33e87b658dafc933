"""vLLM's Python API. `LLM` and `AsyncLLM` each stand on an `LLMEngine`."""
