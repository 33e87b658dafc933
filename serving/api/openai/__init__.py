"""OpenAI's API as vLLM serves it."""
