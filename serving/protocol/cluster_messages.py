"""The control messages between the coordinator, the hosts and their ranks. Commands and reports travel beside them."""

from typing import Any, NamedTuple

# What an `Assignment` asks of a rank.
SERVE = "serve"
SERVE_WARM = "serve with every program compiled"
EXAMINE = "examine"

# In place of a rank, on a message that is for a host or the coordinator itself.
NO_RANK = -1


class Hello(NamedTuple):
    """A host's first message to the coordinator. It must never change, so that any two versions can compare it."""

    node_rank: int
    name: str
    # What must be the same on every host, by name.
    fingerprint: dict[str, str]


class Routed(NamedTuple):
    """A message between the coordinator and another host, with the rank that it is for or from."""

    rank: int
    message: Any


class Assignment(NamedTuple):
    """Has a host start a rank's process."""

    job: str
    # Its host's, and that of its replica's first rank.
    address: str
    leader_address: str
    # For the channels within the replica.
    secret: str


class GroupPort(NamedTuple):
    """The port on which a process group's leader awaits its followers. The coordinator passes it on to them."""

    port: int


class GroupJoin(NamedTuple):
    """A follower's first message to its process group's leader."""

    member: int


class Gathered(NamedTuple):
    """The values of an all-gather: a follower's own on the way to the leader, and every rank's on the way back."""

    values: list[Any]


class ConsistencyCheck(NamedTuple):
    """A value that must be the same in every replica, for the coordinator to compare."""

    name: str
    value: str


class Failure(NamedTuple):
    """What has gone wrong with a rank."""

    cause: str
    # Whether it may only be a consequence of another rank's failure.
    secondary: bool = False
    # False if it is seen from outside, and so cannot say in what phase.
    says_where: bool = True
    # Whether its process is gone, so that nothing more will be heard from it.
    has_exited: bool = False


class RequestsRejected(NamedTuple):
    """Stands for a `Submit` that could not be encoded or decoded. Its requests fail, and the engine never sees them."""

    request_ids: list[int]
    reason: str


class DumpStacks(NamedTuple):
    """Asks for the stacks of a rank's process. `resume` first wakes one that has been stopped."""

    resume: bool


class Stacks(NamedTuple):
    """The answer to `DumpStacks`. It is empty if the process gave none."""

    text: str


class Kill(NamedTuple):
    """Has a host kill a rank's process."""


class Heartbeat(NamedTuple):
    """Tells a host that the coordinator is alive, and will be heard from again within this time."""

    seconds: float
    # Whether the server is stopping, and finishing its open requests.
    draining: bool


class Stop(NamedTuple):
    """Ends a host. With no reason, it is an orderly stop."""

    reason: str | None


class Finding(NamedTuple):
    """One line of `meshserve doctor`."""

    subject: str
    text: str
    # Set if something is wrong.
    remedy: str | None = None
