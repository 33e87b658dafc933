"""Encodes messages as MessagePack, and decodes each against its class's annotations.

Only the classes listed here can come out. The bytes of arrays follow the MessagePack in a blob, so they may pass 4 GiB.
This is the only module that imports msgspec, and a process imports it only once it has a peer.
"""

import dataclasses
import functools
import itertools
import json
from numbers import Integral, Real
from typing import Any, get_type_hints

import ml_dtypes
import numpy as np
from msgspec import convert, msgpack

from meshserve.helpers import one_line
from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.protocol import cluster_messages as cluster
from meshserve.serving.protocol import engine_messages as engine
from meshserve.serving.protocol.kv_messages import Pages, PagesRefused, PagesWanted
from meshserve.serving.protocol.step_inputs import DraftInput, ForwardInput, PageCopy, SampleInput, StepResult
from meshserve.serving.util.checks import plain_text
from meshserve.serving.util.progress import Status

_MESSAGES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(cluster.Routed, cluster.Assignment, cluster.Heartbeat, cluster.Stop, cluster.Kill, cluster.DumpStacks),
        *(cluster.Stacks, cluster.Failure, cluster.Finding, cluster.ConsistencyCheck, cluster.RequestsRejected),
        *(cluster.GroupPort, cluster.GroupJoin, cluster.Gathered, Status),
        *(engine.Submit, engine.Abort, engine.Vocabulary, Adapter, engine.ForgetAdapter, engine.Shutdown),
        *(
            engine.UtilityCall,
            engine.Trace,
            engine.NewWeights,
            engine.ResetPrefixCache,
            engine.AdaptableWeights,
            engine.EngineInfo,
            engine.StepReport,
        ),
        *(DraftInput, ForwardInput, PageCopy, SampleInput, StepResult),
        *(Pages, PagesRefused, PagesWanted),
    )
}
# Each is a number and another message.
_ENVELOPES = cluster.Routed, engine.UtilityCall
_REQUEST_FIELDS = get_type_hints(engine.TokenRequest)

# MessagePack's extension codes. Its own strings are strict UTF-8, and its own integers have 64 bits.
_ARRAY = 0
_SURROGATE_TEXT = 1
_BIG_INTEGER = 2


def encode(message: Any) -> tuple[bytes, list[bytes]]:
    """Returns the MessagePack, and the parts of the blob.

    A `Submit` that cannot be encoded arrives as `RequestsRejected`, so that it ends only its own requests.
    """
    if isinstance(message, cluster.Hello):
        return _encode_hello(message), []
    try:
        return _pack(_tagged(message))
    except Exception as error:
        match message:
            case cluster.Routed(rank, engine.Submit(requests)):
                return encode(cluster.Routed(rank, _rejected([request.id for request in requests], error)))
        raise


def decode(data: bytes, blob: bytes) -> Any:
    """Raises ValueError for a malformed message. A `Submit` whose ids can still be read gives `RequestsRejected`."""
    try:
        if data.startswith(b'["Hello"'):
            return _decode_hello(data)
        return _untagged(*msgpack.decode(data, ext_hook=functools.partial(_from_extension, blob)))
    except Exception as error:
        raise ValueError(f"a control message is malformed: {type(error).__name__}: {one_line(error)}") from None


def _tagged(message: Any) -> tuple[str, Any]:
    name = type(message).__name__
    if _MESSAGES.get(name) is not type(message):
        raise TypeError(f"{name} is not a message")
    if isinstance(message, _ENVELOPES):
        return name, (message[0], _tagged(message[1]))
    return name, _to_columns(message.requests) if isinstance(message, engine.Submit) else message


def _untagged(name: str, body: Any) -> Any:
    kind = _MESSAGES[name]
    if kind in _ENVELOPES:
        number, inner = body
        return kind(convert(number, int), _untagged(*inner))
    if kind is not engine.Submit:
        return convert(body, kind)
    request_ids = _column(body, "id")
    try:
        rows = zip(*(_column(body, field) for field in _REQUEST_FIELDS), strict=True)
        return engine.Submit([engine.TokenRequest(*row) for row in rows])
    except Exception as error:
        return _rejected(request_ids, error)


def _to_columns(requests: list[engine.TokenRequest]) -> dict[str, tuple[list[Any], list[int]]]:
    """For each field, its distinct objects and which one each request has.

    So a prompt and its images are written once for their `n` samples, and a grammar once for all its prompts.
    """
    columns = {}
    for field in _REQUEST_FIELDS:
        values = [getattr(request, field) for request in requests]
        distinct = {id(value): value for value in values}
        indices = dict(zip(distinct, itertools.count()))
        columns[field] = list(distinct.values()), [indices[id(value)] for value in values]
    return columns


def _column(columns: dict[str, Any], field: str) -> list[Any]:
    distinct, indices = columns[field]
    values = [convert(value, _REQUEST_FIELDS[field]) for value in distinct]
    return [values[index] for index in indices]


def _rejected(request_ids: list[int], error: Exception) -> cluster.RequestsRejected:
    return cluster.RequestsRejected(request_ids, f"the request cannot be sent to another host: {one_line(error)}")


def _pack(tagged: tuple[str, Any]) -> tuple[bytes, list[bytes]]:
    writer = _Writer()
    try:
        return msgpack.encode(tagged, enc_hook=writer), writer.parts
    except (UnicodeEncodeError, OverflowError):
        # Rare, so only these messages pay for a walk in Python.
        writer = _Writer()
        return msgpack.encode(_escaped(tagged), enc_hook=writer), writer.parts


class _Extension:
    """A `msgpack.Ext` that can be a dict's key."""

    def __init__(self, code: int, data: bytes) -> None:
        self.ext = msgpack.Ext(code, data)


def _escaped(value: Any) -> Any:
    """A copy in plain containers, with an extension for each string and integer that MessagePack cannot hold."""
    if isinstance(value, str) and not value.isascii():
        return _Extension(_SURROGATE_TEXT, value.encode(errors="surrogatepass"))
    if isinstance(value, int) and value.bit_length() >= 64:
        return _Extension(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_escaped, value))
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: _escaped(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


class _Writer:
    """msgspec's hook for the values that it does not know. It collects the parts of one message's blob."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self._size = 0

    def __call__(self, value: Any) -> Any:
        match value:
            case np.ndarray():
                return self._array(value)
            case _Extension():
                return value.ext
            case str():
                return plain_text(value)
            case np.bool_():
                return bool(value)
            case Integral():
                return int(value)
            case Real():
                return float(value)
        raise TypeError(f"a {type(value).__name__} cannot be part of a message")

    def _array(self, array: np.ndarray) -> msgpack.Ext:
        if array.dtype.hasobject or not array.itemsize:
            # Only a user's wrong weights. They go as opaque bytes, which every rank then refuses by name.
            array = np.zeros(array.shape, "V1")
        dtype = array.dtype
        # NumPy's own spelling has the byte order, but does not know bfloat16 and FP8.
        name = dtype.type.__name__ if dtype.type.__module__ == ml_dtypes.__name__ else dtype.str
        start = self._size
        self.parts.append(array.tobytes())
        self._size += array.nbytes
        return msgpack.Ext(_ARRAY, msgpack.encode((name, array.shape, start, self._size)))


def _from_extension(blob: bytes, code: int, data: memoryview) -> Any:
    if code == _ARRAY:
        name, shape, start, end = msgpack.decode(data)
        # The copy is aligned and writable, and does not keep the whole blob alive.
        return np.frombuffer(memoryview(blob)[start:end], name).reshape(shape).copy()
    if code == _SURROGATE_TEXT:
        return bytes(data).decode(errors="surrogatepass")
    if code == _BIG_INTEGER:
        return int.from_bytes(data, signed=True)
    raise ValueError(f"there is no extension {code}")


def _encode_hello(hello: cluster.Hello) -> bytes:
    """As the JSON that every version reads, so that rank 0 can refuse a host of any other by name."""
    pairs = itertools.chain.from_iterable(hello.fingerprint.items())
    return json.dumps(["Hello", hello.node_rank, hello.name, ["dict", *pairs]]).encode()


def _decode_hello(data: bytes) -> cluster.Hello:
    _, node_rank, name, (_, *pairs) = json.loads(data)
    return convert((node_rank, name, dict(zip(pairs[::2], pairs[1::2], strict=True))), cluster.Hello)
