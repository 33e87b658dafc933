"""The interfaces that users call, each over one `EngineClient`.

`python/` runs a model in the caller's process. The rest is the server: `server.py` starts and stops it, `listeners.py`
opens its ports, and `openai/`, `anthropic/` and `grpc/` are its protocols, the last with a Python client. They share
`service.py`, which admits requests and streams their results.
"""
