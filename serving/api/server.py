"""Runs a server: binds its ports, starts the engine, serves, and stops on a signal or when the engine fails."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.api.listeners import GrpcListener, HttpListener
from meshserve.serving.api.service import FAILED, READY, STARTING, STOPPING, Service
from meshserve.serving.cluster.coordinator import Message, RankMessage
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.config.server import ServerConfig
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.adapters import read_adapter, require_fit
from meshserve.serving.protocol.engine_messages import AdaptableWeights, EngineError, EngineInfo, ReplicasServing
from meshserve.serving.util.progress import COMPILING, LOADING, Status

logger = logging.getLogger(__name__)

# Those that /health reports until the server is ready.
_LOAD_PHASES = STARTING, LOADING, COMPILING


def serve(config: EngineConfig, server_config: ServerConfig) -> None:
    """Serves a model over HTTP and gRPC until SIGINT or SIGTERM. Raises EngineError if the engine fails."""
    folder = config.open_folder()
    paths = server_config.adapter_paths(config.model)
    adapters = {name: read_adapter(name, path, config) for name, path in paths.items()}

    async def run() -> None:
        await _Server(config, folder, Service(server_config, config.model, adapters)).run()

    # Unlike asyncio.run, this does not wait for a thread that is still reading the tokenizer or a schema.
    asyncio.new_event_loop().run_until_complete(run())


class _Server:
    def __init__(self, config: EngineConfig, folder: ModelFolder, service: Service) -> None:
        self._config = config
        self._folder = folder
        self._service = service
        self._http = HttpListener(service)
        self._grpc = GrpcListener(service)
        addresses = {"HTTP": self._http.address, "gRPC": self._grpc.address}
        self._addresses = ", ".join(f"{name} on {address}" for name, address in addresses.items() if address)
        if not self._addresses:
            raise ValueError(f"cannot listen on {service.config.host}: set --port and --grpc-port to free ports")
        self._engine_errors = asyncio.Queue[EngineError]()
        # Signals, and the end of `_run_engine`.
        self._stops = asyncio.Queue[object]()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(stop_signal, self._stops.put_nowait, stop_signal)
        client = self._client = EngineClient(
            self._config, self._folder, warm=True, loop=loop, on_message=self._on_message, metrics=self._service.metrics
        )
        loop.add_signal_handler(signal.SIGUSR1, client.dump_stacks)
        with contextlib.closing(self._service), contextlib.closing(client):
            await self._grpc.set_health(serving=False)
            await self._grpc.server.start()
            http = asyncio.create_task(self._http.listen())
            periodic = self._service.drop_stalled_readers(), self._service.log.throughput(self._service.metrics)
            background = list(map(asyncio.create_task, periodic))
            logger.info("Listening: %s.", self._addresses)
            engine = asyncio.create_task(self._run_engine(client))
            engine.add_done_callback(self._stops.put_nowait)
            await self._stops.get()

            self._service.phase = FAILED if engine.done() else STOPPING
            await self._grpc.set_health(serving=False)
            if not engine.done():
                client.start_draining()
                await self._drain()
            failed = not engine.cancel()
            client.fail_all(EngineError("the server is stopping"))
            # Each allows a second for the last responses to be sent.
            self._http.should_exit = True
            await asyncio.gather(http, self._grpc.server.stop(1))
            for task in background:
                task.cancel()
            if failed:
                engine.result()

    async def _run_engine(self, client: EngineClient) -> None:
        """Opens the service once the engine is ready. It ends only by raising why the engine cannot serve."""
        await asyncio.to_thread(client.wait_until_ready)
        if self._service.phase != STOPPING:
            await self._open(client)
        raise await self._engine_errors.get()

    def _on_message(self, message: Message | Exception) -> None:
        """Keeps the metrics and the health check's phase up to date."""
        service = self._service
        match message:
            case RankMessage(0, _, Status(phase)) if phase in _LOAD_PHASES and service.phase in _LOAD_PHASES:
                service.phase = phase
            case AdaptableWeights():
                try:
                    for name, adapter in service.adapters.items():
                        require_fit(name, adapter, message)
                except ValueError as error:
                    self._client.refuse_start(error)
            case EngineInfo():
                service.exporter.describe_engine(self._config, message)
            case ReplicasServing(replicas):
                service.exporter.replicas.set(replicas)
            case EngineError():
                self._engine_errors.put_nowait(message)

    async def _open(self, client: EngineClient) -> None:
        if client.builder.tokenizer and not client.builder.pooling:
            client.builder.chats.warn_of_unknown_tool_format()
        # Reading the vocabulary holds the GIL, so it is done before there is anyone to hold up. If it fails, the
        # requests that need it will say why.
        with contextlib.suppress(ValueError):
            client.send_vocabulary()
            _ = client.builder.grammars.tokenizer
        # A full collection would otherwise walk every imported module, pausing all streams.
        gc.freeze()
        # The loop waits this long for the GIL after each system call, while a thread writes a heavy reply.
        sys.setswitchinterval(0.001)
        self._service.client = client
        self._service.phase = READY
        await self._grpc.set_health(serving=True)
        logger.info("Ready: %s.", self._addresses)

    async def _drain(self) -> None:
        """Waits for open requests, until the time allowed has passed or another signal comes."""
        seconds = self._service.config.shutdown_timeout
        logger.info("Stopping. Open requests have %g s to finish, or until the next signal.", seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._service.streams and self._stops.empty():
                    await asyncio.sleep(0.02)
