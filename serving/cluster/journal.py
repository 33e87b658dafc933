"""What a replica that starts late must be told, to be like the others."""

from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.protocol.engine_messages import (
    Command,
    ForgetAdapter,
    NewWeights,
    UtilityCall,
    UtilityResult,
    Vocabulary,
)


class Journal:
    """The commands that still hold: the vocabulary, the adapters, and the last weights that were accepted."""

    def __init__(self) -> None:
        self.adapters: dict[bytes, Adapter] = {}
        self.weights: NewWeights | None = None
        # By the number of their call, new weights that may yet be refused.
        self.pending_weights: dict[int, NewWeights] = {}
        self._vocabulary: list[Vocabulary] = []

    @property
    def commands(self) -> list[Command]:
        """All but the weights."""
        return [*self._vocabulary, *self.adapters.values()]

    def record(self, command: Command) -> None:
        match command:
            case Vocabulary():
                self._vocabulary = [command]
            case Adapter(digest):
                self.adapters[digest] = command
            case ForgetAdapter(digest):
                del self.adapters[digest]
            case UtilityCall(number, NewWeights() as weights):
                self.pending_weights[number] = weights

    def record_result(self, result: UtilityResult) -> None:
        if (weights := self.pending_weights.pop(result.number, None)) and not result.error:
            self.weights = weights
