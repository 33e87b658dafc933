"""The error that every API raises for a bad request."""

import contextlib
from collections.abc import Iterator

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class RequestError(ValueError):
    """A request that cannot be served as it stands.

    `param` is the field at fault and `code` the kind of fault, as in OpenAI's error bodies. Either may be None.
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: ValueError) -> "RequestError":
        """The error itself, or one with its message if it is a plain ValueError."""
        return error if isinstance(error, RequestError) else cls(str(error))


class NotFound(RequestError):
    """A request names a model, an adapter or a stored response that this server does not have."""


def context_overflow(problem: str, max_model_len: int, param: str | None) -> RequestError:
    """The error for a request that is too long. Agents look for its last sentence, to know when to compact."""
    message = f"{problem}. This model's maximum context length is {max_model_len} tokens."
    return RequestError(message, param, CONTEXT_LENGTH_EXCEEDED)


@contextlib.contextmanager
def error_param(param: str, *, prefix: bool = True, unless: tuple[str, ...] = ()) -> Iterator[None]:
    """Raises any ValueError from the block as a RequestError about `param`, `unless` it is about one of those.

    With `prefix`, the message gains the field's name, unless the error was about that field already.
    """
    try:
        yield
    except ValueError as error:
        cause = RequestError.of(error)
        if cause.param in unless:
            raise
        message = f"{param}: {cause}" if prefix and cause.param != param else str(cause)
        raise RequestError(message, param, cause.code) from None
