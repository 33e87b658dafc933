"""Runs an engine whose ranks are processes, on one host or many."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.cluster.hosts import Hosts
from meshserve.serving.cluster.rendezvous import RemoteHost
from meshserve.serving.cluster.replica import Fault, Replica
from meshserve.serving.cluster.router import Deliveries, Router
from meshserve.serving.cluster.watchdog import HEARTBEAT_SECONDS, Clock, Watchdog
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.protocol.cluster_messages import (
    NO_RANK,
    SERVE_WARM,
    ConsistencyCheck,
    DumpStacks,
    Failure,
    Finding,
    GroupPort,
    Heartbeat,
    Kill,
    RequestsRejected,
    Stacks,
    Stop,
)
from meshserve.serving.protocol.engine_messages import (
    AdaptableWeights,
    Command,
    EngineError,
    EngineInfo,
    EngineLoad,
    ReplicasServing,
    RequestsLost,
    Sleep,
    StepReport,
    UtilityCall,
    UtilityResult,
)
from meshserve.serving.util.progress import Status

logger = logging.getLogger(__name__)

# For the failure that caused a secondary one to be heard of, and for stacks to arrive.
_GRACE_SECONDS = 1.5
# For a host to say that it has killed a rank.
_EXIT_SECONDS = 10
# With no replica serving, the job ends once each has failed to start this often.
_MOST_FAILED_STARTS = 2
# The number of the call that gives a replica the weights that the others have.
_CATCH_UP = -1


class RankMessage(NamedTuple):
    """A rank's status or finding, with the name by which errors call that rank."""

    rank: int
    name: str
    message: Status | Finding


Message = RankMessage | AdaptableWeights | EngineInfo | StepReport | ReplicasServing | RequestsLost | EngineError


class Coordinator:
    """Starts every rank, relays commands and reports between them and the front end, and restarts a failed replica.

    It calls `receive` from its own threads: with each `RankMessage`, with one `EngineInfo` when all replicas are ready,
    then with reports, and with an `EngineError` if no replica serves or can be started.
    """

    def __init__(
        self,
        config: EngineConfig,
        folder: ModelFolder | None,
        receive: Callable[[Message], object],
        job: str = SERVE_WARM,
    ) -> None:
        if config.uses_ray:
            from meshserve.serving.cluster.ray_hosts import fitted_to_cluster

            config = fitted_to_cluster(config)
        self._config = config
        self._layout = config.layout
        self._receive = receive
        self._job = job
        self.draining = False
        self._clock = Clock()
        self._events: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self._replicas = {ranks[0]: Replica(ranks) for ranks in map(self._layout.replica_ranks, self._layout.ranks)}
        self._has_started = False
        # What the front end was told, once all replicas were ready.
        self._info: EngineInfo | None = None
        self._loads: dict[int, EngineLoad] = {}
        self._last_failure = ""
        self._is_asleep = False
        # The call to sleep or to wake up that has yet to be answered.
        self._sleep_call: int | None = None
        # By the name of a consistency check, the first rank to send it, and its value.
        self._checked: dict[str, tuple[int, str]] = {}
        self._router = Router()
        # One replica that is never started again needs no record of its requests.
        self._is_routed = len(self._replicas) > 1 or config.enable_sleep_mode
        self._routing = threading.RLock()
        self._hosts = Hosts(config, folder, self._on_message, lambda host: self._events.put((NO_RANK, host)))
        self._thread = threading.Thread(target=self._supervise, name="meshserve-coordinator", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        if isinstance(command, UtilityCall) and isinstance(command.task, Sleep):
            self._events.put((NO_RANK, command))
        elif not self._is_routed:
            self._hosts.send(0, command)
        else:
            with self._routing:
                self._deliver(self._router.route(command))
                if isinstance(command, UtilityCall) and not self._router:
                    self._report()

    def dump_stacks(self) -> None:
        """Logs every rank's phase and stacks."""
        self._events.put((NO_RANK, DumpStacks(resume=False)))

    def close(self) -> None:
        """Stops every host, and returns when this one's ranks have been killed."""
        self._events.put((NO_RANK, Stop(None)))
        # The garbage collector can run on any thread.
        if self._thread is not threading.current_thread():
            self._thread.join()

    abandon = close

    def _on_message(self, rank: int, message: Any) -> None:
        """Hands a report straight to the front end, and queues anything else for the coordinator's thread."""
        if isinstance(message, RequestsRejected):
            message = StepReport(
                [], self._loads.get(rank, EngineLoad()), dict.fromkeys(message.request_ids, message.reason)
            )
        if not isinstance(message, StepReport):
            self._events.put((rank, message))
            return
        self._loads[rank] = message.load
        if not self._is_routed:
            self._receive(message)
            return
        with self._routing:
            if rank in self._router:
                self._receive(self._router.merged(rank, message))
                self._deliver(self._router.release())
            else:
                # It is catching up, or has been dropped, and its tokens will come from another replica.
                for result in message.utility_results:
                    self._events.put((rank, result))

    def _deliver(self, deliveries: Deliveries) -> None:
        for leader, command in deliveries:
            self._hosts.send(leader, command)

    def _report(self, *results: UtilityResult) -> None:
        """Tells the front end of the load and the calls that have ended, when no replica's report will."""
        with self._routing:
            report = self._router.merged(None, StepReport([], EngineLoad(), {}))
            self._receive(report._replace(utility_results=(*report.utility_results, *results)))

    def _supervise(self) -> None:
        reason = None
        try:
            self._watch()
        except EngineError as error:
            reason = str(error)
        except Exception as error:
            logger.exception("The coordinator failed.")
            reason = f"the coordinator failed: {type(error).__name__}: {error}"
        if reason:
            self._receive(EngineError(reason))
        self._hosts.close(reason)

    def _watch(self) -> None:
        next_heartbeat = 0.0
        while True:
            if not self._has_started and self._all_have_joined():
                self._has_started = True
                self._check_replicas(self._clock())
            with contextlib.suppress(Empty):
                rank, message = self._events.get(timeout=HEARTBEAT_SECONDS)
                if isinstance(message, Stop):
                    return
                self._handle(rank, message)
            if (now := self._clock()) >= next_heartbeat:
                next_heartbeat = now + HEARTBEAT_SECONDS
                watchdogs = [replica.watchdog for replica in self._replicas.values() if replica.watchdog]
                allowed = max((each.seconds_allowed for each in watchdogs), default=self._config.startup_seconds)
                self._hosts.send_heartbeat(Heartbeat(allowed, self.draining))
            if self._has_started and self._events.empty():
                self._check_replicas(now)

    def _all_have_joined(self) -> bool:
        missing = self._hosts.missing()
        limit = self._config.startup_seconds
        if missing and self._clock() > limit:
            ranks = " and ".join(f"rank {number}" for number in missing)
            remedy = (
                "check that Ray has the devices free"
                if self._config.uses_ray
                else "check that it runs, can reach master_addr, and has the secret"
            )
            raise EngineError(f"{ranks} (never heard from): did not join within {limit:g} s of start-up; {remedy}")
        return not missing

    def _handle(self, rank: int, message: Any) -> None:
        replica = self._replicas[self._layout.replica_ranks(max(rank, 0))[0]]
        watchdog = replica.watchdog
        if isinstance(message, Failure) and message.has_exited:
            replica.live_ranks.discard(rank)
        match message:
            case RemoteHost():
                self._hosts.admit(message)
            case DumpStacks():
                self._dump_all(message)
            case UtilityCall(number, Sleep(is_asleep)):
                self._set_asleep(is_asleep)
                self._sleep_call = number
            case Failure(cause, _, says_where) if not self._has_started:
                where = "" if says_where else " while waiting for the other hosts"
                raise EngineError(f"{self._hosts.name(rank)}: {cause}{where}")
            case Failure(cause) if watchdog is None and not self._hosts.are_present(replica.ranks):
                self._last_failure = f"{self._hosts.name(rank)}: {cause}"
            case _ if watchdog is None:
                pass  # Its replica has been stopped.
            case ConsistencyCheck(name, value):
                first, expected = self._checked.setdefault(name, (rank, value))
                if value != expected:
                    cause = f"{name} is {value} there, but {expected} on {self._hosts.name(first)}"
                    self._record_fault(replica, f"{self._hosts.name(rank)}: refused while loading the model: {cause}")
            case Status() | Finding():
                if isinstance(message, Status):
                    watchdog.record(rank, message, self._clock())
                    if rank == replica.leader and not replica.fault:
                        with self._routing:
                            self._router.heard_from(rank)
                            self._deliver(self._router.release())
                self._receive(RankMessage(rank, self._hosts.name(rank), message))
            case AdaptableWeights() if self._info is None:
                self._receive(message)
            case GroupPort():
                for follower in replica.ranks[1:]:
                    self._hosts.send(follower, message)
            case EngineInfo() if rank == replica.leader:
                watchdog.start_serving(message.device_kind)
                replica.info = message
            case UtilityResult(_, error):
                replica.is_updating = False
                if error:
                    self._record_fault(replica, f"{self._hosts.name(rank)}: cannot take the updated weights: {error}")
            case Stacks(text):
                where = watchdog.statuses[rank].where
                logger.warning("The stacks of %s, %s:\n%s", self._hosts.name(rank), where, text or "It did not answer.")
                if replica.fault:
                    replica.fault.stacks_awaited.discard(rank)
            case Failure(cause, secondary, says_where):
                where = "" if says_where else f" {watchdog.where(rank)}"
                self._record_fault(
                    replica, f"{self._hosts.name(rank)}: {cause}{where}", secondary and len(replica.ranks) > 1
                )

    def _dump_all(self, dump: DumpStacks) -> None:
        for replica in self._replicas.values():
            for rank, status in replica.watchdog.statuses.items() if replica.watchdog else ():
                logger.warning("%s was last heard from %s.", self._hosts.name(rank), status.where)
                self._hosts.send(rank, dump)

    def _record_fault(self, replica: Replica, reason: str, secondary: bool = False, stuck: Iterable[int] = ()) -> None:
        """Notes a replica's failure. Its first is the one that is named, unless it was only secondary."""
        if not replica.fault or (replica.fault.secondary and not secondary):
            replica.fault = Fault(reason, secondary, self._clock() + _GRACE_SECONDS, set(stuck))
            for rank in stuck:
                self._hosts.send(rank, DumpStacks(resume=True))

    def _check_replicas(self, now: float) -> None:
        """Moves each replica on to its next state. Raises EngineError if the job cannot go on."""
        replicas = self._replicas.values()
        for replica in replicas:
            if replica.watchdog and not replica.fault and (hang := replica.watchdog.check(now)):
                self._record_fault(replica, f"{self._hosts.name(*hang.ranks)}: {hang.cause}", stuck=replica.ranks)
            if fault := replica.fault:
                if now > fault.due or not (fault.secondary or fault.stacks_awaited):
                    self._drop(replica, fault.reason)
            elif replica.info and replica.serving_since is None:
                self._catch_up(replica, replica.info)
            elif replica.is_due(now) and self._hosts.are_present(replica.ranks) and not self._is_asleep:
                replica.start(Watchdog(replica.ranks, self._config, now))
                self._hosts.start(replica.ranks, self._job)
            elif replica.live_ranks and not replica.watchdog and now > replica.stopped_at + _EXIT_SECONDS:
                in_use = {self._layout.host_of(rank) for other in replicas if other.watchdog for rank in other.ranks}
                for host in set(map(self._layout.host_of, replica.live_ranks)) - in_use:
                    self._hosts.disconnect(host)
        if self._info is None and len(self._router) == len(replicas):
            infos = [replica.info for replica in replicas if replica.info]
            longest = min(info.max_model_len for info in infos)
            self._info = dataclasses.replace(
                infos[0], max_model_len=longest, num_pages=sum(it.num_pages for it in infos)
            )
            self._receive(self._info)
        if self._sleep_call is not None:
            self._answer_sleep_call(self._sleep_call)
        if not any(map(self._may_yet_serve, replicas)):
            raise EngineError(self._last_failure)

    def _may_yet_serve(self, replica: Replica) -> bool:
        return bool(replica.watchdog) or (
            replica.failed_starts < _MOST_FAILED_STARTS and self._hosts.are_present(replica.ranks)
        )

    def _catch_up(self, replica: Replica, info: EngineInfo) -> None:
        """Gives a replica that has loaded what the others have been told since, and then requests."""
        if self._info and info.max_model_len < self._info.max_model_len:
            cause = f"its KV cache now holds only {info.max_model_len:,} tokens; is something else using its devices?"
            self._record_fault(replica, f"{self._hosts.name(replica.leader)}: {cause}")
            return
        with self._routing:
            journal = self._router.journal
            if journal.pending_weights or replica.is_updating:
                return
            if journal.weights and replica.weights is not journal.weights:
                replica.weights = journal.weights
                replica.is_updating = True
                self._hosts.send(replica.leader, UtilityCall(_CATCH_UP, journal.weights))
                return
            replica.serving_since = self._clock()
            self._deliver(self._router.add(replica.leader, (info.num_pages + info.host_pages) * info.page_size))
            self._deliver(self._router.release())
        self._receive(ReplicasServing(len(self._router)))
        if self._info:
            logger.info("%s is serving again.", self._hosts.name(replica.leader))

    def _drop(self, replica: Replica, reason: str) -> None:
        """Kills a failed replica, and moves its requests. Raises EngineError if it is not to be started again."""
        is_waking = self._sleep_call is not None and replica.serving_since is None
        if self._info is None or (len(self._replicas) == 1 and not is_waking):
            raise EngineError(reason)
        self._last_failure = reason
        self._stop(replica, reason)
        if is_waking:
            self._set_asleep(True)
            self._report(UtilityResult(self._sleep_call or 0, f"the model stays asleep: {reason}"))
            self._sleep_call = None
        else:
            logger.error(
                "%s. It will be started again in %g s; %d replica(s) go on.", reason, replica.delay, len(self._router)
            )

    def _stop(self, replica: Replica, failure: str | None) -> None:
        with self._routing:
            if replica.leader in self._router:
                if blamed := self._router.drop(replica.leader):
                    self._receive(
                        RequestsLost(blamed, f"two replicas have failed while running this request: {failure}")
                    )
                self._deliver(self._router.release())
                self._receive(ReplicasServing(len(self._router)))
                self._report()
        replica.stop(self._clock(), has_failed=failure is not None)
        for rank in replica.ranks:
            self._hosts.send(rank, Kill())

    def _set_asleep(self, is_asleep: bool) -> None:
        self._is_asleep = is_asleep
        for replica in self._replicas.values() if is_asleep else ():
            self._stop(replica, None)

    def _answer_sleep_call(self, number: int) -> None:
        present = [replica for replica in self._replicas.values() if self._hosts.are_present(replica.ranks)]
        if all(not it.live_ranks if self._is_asleep else it.serving_since is not None for it in present):
            self._sleep_call = None
            self._report(UtilityResult(number, None))
