"""Starts, watches and kills the processes of this host's ranks."""

import contextlib
import functools
import logging
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.protocol.cluster_messages import Assignment, DumpStacks, Failure, Kill, Stacks
from meshserve.serving.transport.channel import Outbox

logger = logging.getLogger(__name__)

# Not `multiprocessing`, which would run the user's script again in each child.
COMMAND = [sys.executable, "-P", "-m", "meshserve.serving.cluster.rank_process"]
# These often go to the whole process group, and it is the parent that acts on them.
SIGNALS_FOR_THE_PARENT = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
STACKS_SIGNAL = signal.SIGUSR2
# A process in a call to a driver or to dead storage cannot end until that returns.
_EXIT_SECONDS = 3

Receive = Callable[[int, Any], None]


class ProcessManager:
    """This host's ranks, each a child process, so that whatever one does it can be named, examined and killed.

    `receive` is called from other threads, with a rank and its message, or the `Failure` that its process has ended.
    """

    def __init__(self, config: EngineConfig, folder: ModelFolder | None, receive: Receive) -> None:
        self._config = config
        self._folder = folder
        self._receive = receive
        self._children: dict[int, _Child] = {}

    def send(self, rank: int, message: Any) -> None:
        """Acts on a message that is about the rank's process, and passes any other on to it."""
        match message:
            case Assignment():
                self._children[rank] = _Child(functools.partial(self._receive, rank))
                self._children[rank].outbox.put((rank, message, self._config, self._folder))
                logger.info("Started engine process %d.", self._children[rank].process.pid)
            case _ if rank not in self._children:
                pass
            case DumpStacks(resume):
                threading.Thread(target=self._children[rank].dump_stacks, args=(resume,), daemon=True).start()
            case Kill():
                self._children[rank].process.kill()
            case _:
                self._children[rank].outbox.put(message)

    def close(self) -> None:
        for child in self._children.values():
            child.process.kill()
        for child in self._children.values():
            child.reader.join(_EXIT_SECONDS)


class _Child:
    """One rank's process, with a socket for its messages and another for its stacks."""

    def __init__(self, receive: Callable[[Any], None]) -> None:
        self._receive = receive
        ours, theirs = socket.socketpair()
        self._stacks, their_stacks = socket.socketpair()
        # The child inherits the blocked signals, so none can kill it while it is still importing.
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, [*SIGNALS_FOR_THE_PARENT, STACKS_SIGNAL])
        with theirs, their_stacks:
            try:
                descriptors = theirs.fileno(), their_stacks.fileno()
                env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                command = [*COMMAND, *map(str, descriptors)]
                self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors, env=env)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        # Only this process and its own child hold the two ends, so pickles are safe here.
        self._connection = Connection(ours.detach())
        self.outbox = Outbox(self._connection.send, self.process.kill)
        self.reader = threading.Thread(target=self._read, name="meshserve-rank", daemon=True)
        self.reader.start()

    def dump_stacks(self, resume: bool) -> None:
        for number in (STACKS_SIGNAL, *[signal.SIGCONT] * resume):
            self.process.send_signal(number)
        text = b""
        with contextlib.suppress(OSError, ValueError), selectors.DefaultSelector() as written:
            written.register(self._stacks, selectors.EVENT_READ)
            while written.select(0.1 if text else 1) and (more := self._stacks.recv(1 << 16)):
                text += more
        self._receive(Stacks(text.decode(errors="replace")))

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._receive(self._connection.recv())
        code = self.process.wait()
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        # JAX aborts when it loses a peer.
        self._receive(
            Failure(f"the engine process {cause}", secondary=code == -signal.SIGABRT, says_where=False, has_exited=True)
        )
        self.outbox.close(_EXIT_SECONDS)
        self._connection.close()
        self._stacks.close()
