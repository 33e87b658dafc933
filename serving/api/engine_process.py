"""The engine in a child process, so that a server's front end never imports JAX or waits on a device."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

from tqdm import tqdm

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.config import EngineConfig
from meshserve.serving.console import show_logs
from meshserve.serving.messages import Command, EngineError, EngineInfo, StepReport

# These often go to the whole process group, and it is the front end that decides when to stop.
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class Phase(NamedTuple):
    """What the engine is doing on its way to being ready."""

    name: str


Message = Phase | EngineInfo | StepReport | EngineError


class EngineProcess:
    """Calls `receive` from a thread: with phases, EngineInfo once it is warm, then reports, and last an error."""

    def __init__(
        self,
        config: EngineConfig,
        folder: ModelFolder,
        receive: Callable[[Message], object],
        run: Callable[..., None] | None = None,
    ) -> None:
        """`run` takes the engine's place in the child, to measure the front end alone."""
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=run or _serve, args=(config, folder, theirs), name="meshserve-engine")
        # The child inherits the block, which covers its imports. Starting the tracker would lift it.
        resource_tracker.ensure_running()
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        self.pid = self._process.pid
        theirs.close()
        self._reader = threading.Thread(target=self._read, args=(receive,), daemon=True)
        self._reader.start()
        # Images are megabytes, which the caller's event loop should not wait to write.
        self._outgoing: SimpleQueue[Command | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def send(self, command: Command) -> None:
        self._outgoing.put(command)

    def close(self) -> None:
        """The engine holds nothing that must be saved."""
        self._process.kill()
        self._outgoing.put(None)
        self._reader.join()
        self._writer.join()
        self._connection.close()

    def _write(self) -> None:
        try:
            while (command := self._outgoing.get()) is not None:
                self._connection.send(command)
                del command
        except ConnectionError:
            pass  # The engine has gone, and the reader is about to say so.
        finally:
            # Any other fault would leave requests waiting for good.
            self._process.kill()

    def _read(self, receive: Callable[[Message], object]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                receive(self._connection.recv())
        self._process.join()
        code = self._process.exitcode or 0
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        receive(EngineError(f"the engine process {cause}"))


def _serve(config: EngineConfig, folder: ModelFolder, connection: Connection) -> None:
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    commands: SimpleQueue[Command] = SimpleQueue()
    threading.Thread(target=_forward_commands, args=(connection, commands), daemon=True).start()
    show_logs()
    # Its own lock is a semaphore, which would be left behind when this process is killed.
    tqdm.set_lock(threading.RLock())

    from meshserve.serving.engine import Engine

    connection.send(Phase("loading the model"))
    try:
        engine = Engine(config, folder)
    except (ValueError, OSError) as error:
        connection.send(EngineError(str(error)))
        return
    connection.send(Phase("compiling"))
    engine.runner.warm_up()
    connection.send(engine.info)
    engine.run(commands, connection.send)


def _forward_commands(connection: Connection, commands: SimpleQueue[Command]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            commands.put(connection.recv())
    # The front end has gone, and the main thread may be deep in a load or a compile.
    os._exit(1)
