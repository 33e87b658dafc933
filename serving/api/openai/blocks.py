"""What the Responses and Messages APIs have in common: one reply as a list of blocks, streamed as typed events."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from meshserve.serving.api.openai.bodies import ChatBody
from meshserve.serving.api.openai.conversation import ConversationHandler, render
from meshserve.serving.api.openai.errors import ErrorResponse
from meshserve.serving.api.openai.handler import Json
from meshserve.serving.api.openai.large_json import to_json
from meshserve.serving.api.service import Service, pool_for_messages
from meshserve.serving.protocol.errors import error_param
from meshserve.serving.protocol.events import Event, Reasoning, Text, ToolCall, merged, text_of
from meshserve.serving.protocol.outputs import CompletionOutput, RequestOutput


class BlocksHandler(ConversationHandler):
    """Makes a block of each run of text or reasoning, and of each call. A whole response is a stream's last state."""

    # Their clients send a large limit with every request.
    max_tokens_must_fit = False

    def __init__(self, body: ChatBody, service: Service) -> None:
        super().__init__(body, service)
        # The finished blocks, in this API's shape.
        self.blocks: list[Json] = []
        self.has_called = False
        self.reasoning_tokens = 0
        self._pieces: list[Event] = []

    @property
    @abstractmethod
    def reply(self) -> Json:
        """The response as it stands."""

    @abstractmethod
    def start(self) -> Iterator[Json]: ...

    @abstractmethod
    def start_block(self, first: Event) -> Iterator[Json]: ...

    @abstractmethod
    def extend_block(self, piece: Event) -> Json: ...

    @abstractmethod
    def end_block(self, whole: Event, *, is_cut_off: bool) -> Iterator[Json]:
        """Also adds it to `blocks`."""

    @abstractmethod
    def end(self, output: CompletionOutput) -> Iterator[Json]: ...

    @abstractmethod
    def failure(self, error: ErrorResponse) -> Json: ...

    def chunks(self, number: int, result: RequestOutput) -> Iterator[Json]:
        (output,) = result.outputs
        self._count_cached(number, result)
        if not self._completion_tokens:
            yield from self.start()
        self._completion_tokens += len(output.token_ids)
        # An empty reply still has a block of text, which clients index.
        is_empty = output.finished() and not (self._pieces or output.events)
        for event in [Text("")] if is_empty else output.events or ():
            is_call = isinstance(event, ToolCall) and event.name is not None
            if is_call or not self._pieces or type(event) is not type(self._pieces[-1]):
                yield from self._end_block(is_cut_off=False)
                yield from self.start_block(event)
            self.has_called |= is_call
            self.reasoning_tokens += event.tokens if isinstance(event, Reasoning) else 0
            self._pieces.append(event)
            if text_of(event):
                yield self.extend_block(event)
        if output.finished():
            yield from self._end_block(is_cut_off=output.finish_reason != "stop")
            yield from self.end(output)

    def full_response(self, results: dict[int, RequestOutput]) -> Json:
        list(self.chunks(0, results[0]))
        return self.reply

    def events(self, chunks: Iterable[Json]) -> bytes:
        return "".join(f"event: {chunk['type']}\ndata: {to_json(chunk)}\n\n" for chunk in chunks).encode()

    def end_of_stream(self, error: ErrorResponse | None) -> bytes:
        return self.events([self.failure(error)] if error else [])

    def _end_block(self, *, is_cut_off: bool) -> Iterator[Json]:
        for whole in merged(self._pieces):
            yield from self.end_block(whole, is_cut_off=is_cut_off)
        self._pieces = []


async def count_tokens(body: ChatBody, service: Service, messages_field: str) -> int:
    """The length of a conversation's prompt, even if that does not fit."""
    service.adapter_for(body.model)
    builder = service.ready().builder

    def count() -> int:
        rendered = render(body, body.messages, builder, service.config, messages_field)
        with error_param(messages_field):
            return service.checked_token_count(
                len(builder.tokenized(rendered, None, add_special_tokens=False).token_ids)
            )

    return await service.in_a_thread(pool_for_messages(body.messages), count)
