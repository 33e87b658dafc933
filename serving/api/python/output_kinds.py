"""Gives a request's results as its `output_kind` asks."""

from collections.abc import Callable

from meshserve.serving.frontend.outputs.completion import join
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.outputs import RequestOutput
from meshserve.serving.protocol.sampling_params import RequestOutputKind


class OutputCollector:
    """Listens to a generation, and for `CUMULATIVE` adds its deltas up."""

    def __init__(self, generation: Generation, wake: Callable[[Generation], object]) -> None:
        self.generation = generation
        self._kind = generation.params.output_kind
        self._last: RequestOutput | None = None
        generation.listen(wake, streaming=self._kind is not RequestOutputKind.FINAL_ONLY)

    @property
    def is_done(self) -> bool:
        return self.generation.has_failed or bool(self._last and self._last.finished)

    def take(self) -> RequestOutput | None:
        if not (result := self.generation.take()):
            return None
        if self._kind is RequestOutputKind.CUMULATIVE and self._last:
            outputs = {output.index: output for output in self._last.outputs}
            for new in result.outputs:
                outputs[new.index] = join([outputs[new.index], new]) if new.index in outputs else new
            result.outputs = [outputs[index] for index in sorted(outputs)]
            result.prompt_logprobs = self._last.prompt_logprobs
        self._last = result
        return result
