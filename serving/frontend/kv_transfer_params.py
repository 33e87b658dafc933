"""vLLM's `kv_transfer_params`, which a proxy carries from the prefill's response to the decode's request.

They come by way of a client, so they are signed. Otherwise any client could have a replica connect to any address.
"""

import hmac
from collections.abc import Mapping
from typing import Any

from meshserve.serving.config.environment import SECRET_VARIABLE, shared_secret
from meshserve.serving.config.kv_transfer import KVTransfer
from meshserve.serving.protocol.engine_messages import KVSource
from meshserve.serving.protocol.errors import RequestError

NAME = "kv_transfer_params"


def read_kv_transfer_params(extra_args: Any, role: KVTransfer | None) -> tuple[KVSource | None, bool]:
    """The replica to take the prompt's pages from, and whether the response is to say where they are."""
    given = extra_args.get(NAME) if isinstance(extra_args, Mapping) else None
    if not (role and given):
        return None, False
    if not isinstance(given, Mapping):
        raise RequestError(f"{NAME} must be an object", NAME)
    source = None
    if role.consumes and given.get("do_remote_prefill"):
        source = KVSource(given.get("remote_host", ""), given.get("remote_port", 0))
        if not hmac.compare_digest(ascii(given.get("signature")), ascii(_signature(source))):
            raise RequestError(f"{NAME} must be as a replica with this one's {SECRET_VARIABLE} returned them", NAME)
    return source, role.produces and bool(given.get("do_remote_decode"))


def kv_transfer_params_for(source: KVSource) -> dict[str, Any]:
    address = {"remote_host": source.host, "remote_port": source.port}
    return {"do_remote_prefill": True, "do_remote_decode": False, **address, "signature": _signature(source)}


def _signature(source: KVSource) -> str:
    key = hmac.digest(shared_secret().encode(errors="surrogateescape"), NAME.encode(), "sha256")
    return hmac.digest(key, ascii(source).encode(), "sha256").hex()
