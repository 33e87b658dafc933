"""The settings for sending KV pages between replicas, read from vLLM's `kv_transfer_config`."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshserve.serving.config.environment import SECRET_VARIABLE, shared_secret
from meshserve.serving.util import checks

_ROLES = "kv_producer", "kv_consumer", "kv_both"
# vLLM's ways to send pages from prefill to decode. There is one way here, which stands for them all.
_CONNECTORS = "NixlConnector", "MooncakeConnector", "P2pNcclConnector"
_IGNORED = (
    *("engine_id", "kv_buffer_device", "kv_buffer_size", "kv_connector_extra_config"),
    *("kv_load_failure_policy", "kv_parallel_size", "kv_rank"),
)


class KVTransfer(NamedTuple):
    """Whether a replica gives out KV pages or takes them, and where it listens. Its port of 0 is any free one."""

    produces: bool
    consumes: bool
    host: str | None
    port: int

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "KVTransfer":
        settings = {key: value for key, value in given.items() if value is not None and key not in _IGNORED}
        for key in settings:
            checks.one_of("a key of kv_transfer_config", key, ("kv_role", "kv_connector", "kv_ip", "kv_port"))
        checks.one_of("kv_role in kv_transfer_config", role := settings.get("kv_role"), _ROLES)
        checks.one_of("kv_connector in kv_transfer_config", settings.get("kv_connector", _CONNECTORS[0]), _CONNECTORS)
        if not shared_secret():
            raise ValueError(f"kv_transfer_config needs {SECRET_VARIABLE}, the same for every replica")
        if (host := settings.get("kv_ip") or os.environ.get("VLLM_HOST_IP")) in ("0.0.0.0", "::"):
            raise ValueError(f"kv_ip must be the address at which the other replicas reach this one, not {host}")
        # vLLM's examples give it as a string.
        port = settings.get("kv_port", 0)
        port = checks.integer("kv_port", int(port) if str(port).isdecimal() else port, 0, 65535)
        return cls(role != "kv_consumer", role != "kv_producer", host and str(host), port)
