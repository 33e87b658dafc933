"""The server's settings, which `meshserve serve` takes beside the engine's."""

import contextlib
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

from meshserve.serving.config import environment
from meshserve.serving.config.options import check_options, flag, option
from meshserve.serving.util import checks

HTTP_PORT = 8000
GRPC_PORT = 50051
MAX_REQUEST_BYTES = 32 << 20
_KEY_VARIABLES = "MESHSERVE_API_KEY", "VLLM_API_KEY"


@dataclass(kw_only=True, repr=False)
class ServerConfig:
    """Addresses, API keys, TLS, CORS, chat defaults and queue limits. It has no repr, which would show the keys."""

    host: str = option("127.0.0.1", "the address to listen on; 0.0.0.0 is every one")
    port: int | None = option(None, f"for HTTP; 0 picks a free one (default: {HTTP_PORT})")
    grpc_port: int | None = option(None, f"0 picks a free one (default: {GRPC_PORT})")
    served_model_name: tuple[str, ...] = option((), "names that requests may call the model (default: MODEL)")
    lora_modules: tuple[str, ...] = option((), "adapters as NAME=PATH, which requests choose by their model")
    api_key: tuple[str, ...] = option(
        (), f"keys, one of which every request must bring (default: ${_KEY_VARIABLES[0]})"
    )
    ssl_certfile: str | None = option(None, "turns TLS on for HTTP and gRPC, with this certificate chain")
    ssl_keyfile: str | None = option(None, "its private key (default: in the same file)")
    ssl_ca_certs: str | None = option(None, "the authorities that sign clients' certificates")
    ssl_cert_reqs: int = option(0, "2 requires a certificate of every client", choices=(0, 2))
    root_path: str = option("", "the path prefix that a proxy serves this under")
    allowed_origins: list | None = option(None, "origins that browsers may call from, as a JSON list (default: none)")
    allowed_methods: list | None = option(None, "methods that they may use (default: all)")
    allowed_headers: list | None = option(None, "headers that they may send (default: all)")
    allow_credentials: bool = option(False, "lets them send cookies")
    trust_request_chat_template: bool = option(False, "lets a request bring its own chat template")
    default_chat_template_kwargs: dict | None = option(None, "variables for the chat template, as a JSON object")
    response_role: str = option("assistant", "the role of a chat's replies")
    return_tokens_as_token_ids: bool = option(False, "spells tokens in logprobs as token_id:N")
    max_num_queued_reqs: int = option(16_384, "most samples running and waiting", least=1)
    max_num_queued_tokens: int = option(100_000_000, "most prompt tokens among them", least=1)
    max_num_queued_image_bytes: int = option(4 << 30, "most bytes of their images, once cut into tiles", least=1)
    stream_timeout: float = option(60.0, "seconds that a client may keep its request or its reply waiting")
    shutdown_timeout: float = option(30.0, "seconds that open requests have to finish after SIGTERM")
    enable_log_requests: bool = option(False, "logs each request, with its prompt")
    disable_log_requests: bool = option(False, "the older opposite of the last, which it overrules")
    enable_log_outputs: bool = option(False, "logs generated text")
    enable_log_deltas: bool = option(True, "logs it as it is sent, and not only at its end")
    max_log_len: int | None = option(None, "most characters or token ids to log of a prompt or an output", least=0)
    disable_uvicorn_access_log: bool = option(False, "leaves out the log's line for each request")
    disable_access_log_for_endpoints: str = option("", "only for these paths, with commas between them")
    disable_log_stats: bool = option(False, "leaves out the line of throughput and queue, every ten busy seconds")
    enable_request_id_headers: bool = option(True, "gives every response an X-Request-Id: the request's, or a new one")
    otlp_traces_endpoint: str | None = option(None, "an OpenTelemetry collector, which gets a span for each request")
    enable_runtime_lora_updating: bool = option(False, "adds the routes that load and unload adapters, from any path")
    disable_fastapi_docs: bool = option(False, "leaves out /docs and /openapi.json")
    enable_offline_docs: bool = option(False, "leaves out /docs, whose scripts come from another site")
    headless: bool = option(False, "opens no port for requests, as on every host but the first")
    enable_prompt_tokens_details: bool = option(True, "says in a usage how much came from the prefix cache")
    enable_force_include_usage: bool = option(False, "puts the usage in every chunk of every stream")
    exclude_tools_when_tool_choice_none: bool = option(False, "keeps tools that may not be called out of the prompt")
    max_stored_response_bytes: int = option(
        256 << 20, "memory for /v1/responses to keep replies in; 0 keeps none", least=0
    )
    max_tokenize_tokens: int | None = option(None, "most tokens for the routes that only tokenize", least=1)
    h11_max_header_count: int = option(256, "most headers in a request", least=1)
    h11_max_incomplete_event_size: int | None = option(None, "most bytes of them (default: 16 KiB)", least=1)

    def __post_init__(self) -> None:
        check_options(self)
        for name in ("port", "grpc_port"):
            checks.integer(flag(name), getattr(self, name) or 0, 0, 65535)
        checks.number("--stream-timeout", self.stream_timeout, 0, 1_000_000, above_low=True)
        checks.number("--shutdown-timeout", self.shutdown_timeout, 0, math.inf)
        for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
            if not all(isinstance(item, str) for item in checks.items(name, getattr(self, name) or [])):
                raise ValueError(f"{name} must be a JSON list of strings")
        # As from an unset shell variable. Taken for the default, it would turn TLS off or listen on every address.
        for name in ("host", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
            if getattr(self, name) == "":
                raise ValueError(f"{flag(name)} is empty; give it a value, or leave it out")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ValueError("TLS needs --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ValueError("--ssl-cert-reqs 2 needs --ssl-ca-certs")
        self.enable_runtime_lora_updating |= environment.is_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
        self.enable_log_requests &= not self.disable_log_requests
        self.max_tokenize_tokens = self.max_tokenize_tokens or environment.limit("VLLM_MAX_TOKENIZE_TOKENS")
        if environment.is_off("VLLM_ENABLE_RESPONSES_API_STORE"):
            self.max_stored_response_bytes = 0
        self.api_key = _keys_in_environment() if self.api_key == () else _checked_keys("--api-key", self.api_key)

    def adapter_paths(self, model: str) -> dict[str, str]:
        """The folder of each of --lora-modules, by the model name that requests choose it with."""
        paths: dict[str, str] = {}
        for name, path in map(_name_and_path, self.lora_modules):
            if name in (*paths, *(self.served_model_name or [model])):
                raise ValueError(f"--lora-modules has the name {name!r}, which is taken")
            paths[name] = path
        return paths


def _keys_in_environment() -> tuple[str, ...]:
    present = [name for name in _KEY_VARIABLES if name in os.environ]
    if not present:
        return ()
    name = next(filter(os.environ.get, present), present[0])
    return _checked_keys(f"${name}", [os.environ[name]])


def _checked_keys(source: str, keys: Iterable[str]) -> tuple[str, ...]:
    # A key that was read from a file often keeps its byte-order mark or its newline, which no header can hold.
    stripped = tuple(key.removeprefix("\ufeff").strip() for key in keys)
    if not (stripped and all(stripped)):
        raise ValueError(f"the API key is empty in {source}; set one, or remove that to serve without a key")
    return stripped


def _name_and_path(text: str) -> tuple[str, str]:
    """Reads one of --lora-modules: NAME=PATH, or vLLM's {"name": ..., "path": ...}."""
    with contextlib.suppress(ValueError):
        match (
            json.loads(text) if text.startswith("{") else dict(zip(("name", "path"), text.split("=", 1), strict=True))
        ):
            case {"name": str(name), "path": str(path)} if name and path:
                return name, path
    raise ValueError(f"each of --lora-modules must be NAME=PATH, not {text!r}")
