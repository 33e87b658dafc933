"""The host-side connections among the ranks of one replica. The devices' own collectives are JAX's."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

from meshserve.serving.protocol.cluster_messages import Assignment, ConsistencyCheck, Gathered, GroupJoin, GroupPort
from meshserve.serving.protocol.step_inputs import SamplerOutput, StepResult
from meshserve.serving.transport.channel import Channel, frame, listen
from meshserve.serving.util.progress import WAITING, Progress


class ProcessGroup:
    """The processes that run one replica. The first, its leader, schedules each step and broadcasts it.

    The default is a group of one, which opens no connection.
    """

    def __init__(
        self,
        rank: int = 0,
        ranks: range = range(1),
        progress: Progress | None = None,
        to_coordinator: Callable[[Any], None] = lambda _: None,
    ) -> None:
        self.rank = rank
        # Within the group, so the leader's is 0.
        self.index = ranks.index(rank)
        self.size = len(ranks)
        self.address = ""
        self.leader_address = ""
        self.progress = progress or Progress()
        self._ranks = ranks
        self.to_coordinator = to_coordinator
        # The leader's to each follower, in order, or a follower's to the leader.
        self._channels: list[Channel] = []

    def connect(self, assignment: Assignment, from_coordinator: Callable[[], GroupPort]) -> None:
        """Connects each follower to the leader, whose port reaches them by way of the coordinator."""
        self.address = assignment.address
        self.leader_address = assignment.leader_address
        with self.progress.during(WAITING):
            if self.index:
                self._channels = [Channel.connect((self.leader_address, from_coordinator().port), assignment.secret)]
                self._channels[0].send(GroupJoin(self.index))
                return
            with listen(self.address, 0) as listener:
                self.to_coordinator(GroupPort(listener.getsockname()[1]))
                self._channels = self._accept(listener, assignment.secret)

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, once all have called it. A value is None, a number, a string or a list."""
        if self.size == 1:
            return [value]
        with self.progress.during(WAITING):
            if self.index:
                self._channels[0].send(Gathered([value]))
                return self._channels[0].recv().values
            values = [value, *(channel.recv().values[0] for channel in self._channels)]
            self.broadcast(Gathered(values))
            return values

    def require_same(self, name: str, value: str) -> None:
        """Raises ValueError on a rank whose value is not the leader's. Every rank calls it."""
        if (first := self.all_gather(value)[0]) != value:
            raise ValueError(f"{name} is {value} here, but {first} on rank {self._ranks[0]}")
        # So that no rank goes on while another is being refused.
        self.all_gather(None)
        # Replicas do not wait for each other, so the coordinator compares those.
        self.to_coordinator(ConsistencyCheck(name, value))

    def broadcast(self, message: Any) -> None:
        """Sends the leader's message to every follower. On a follower it does nothing."""
        if self._channels and not self.index:
            data = frame(message)
            for channel in self._channels:
                channel.send_frame(data)

    def receive_broadcast(self) -> Any:
        return self._channels[0].recv()

    def send_to_leader(self, outputs: list[SamplerOutput], sender: int) -> list[SamplerOutput]:
        """Gives the leader a step's outputs from the follower with that index. A follower gets its own back."""
        if self.index == sender:
            self._channels[0].send(StepResult(outputs))
        return outputs if self.index else self._channels[sender - 1].recv().outputs

    def _accept(self, listener: socket.socket, secret: str) -> list[Channel]:
        joined: dict[int, Channel] = {}
        while len(joined) < self.size - 1:
            connection, _ = listener.accept()
            with contextlib.suppress(OSError):
                channel = Channel(connection, secret, accepted=True)
                joined[channel.recv().member] = channel
        return [joined[index] for index in sorted(joined)]
