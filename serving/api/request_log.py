"""The server's log of its work: a line for each request, one of throughput, and if asked for, prompts and outputs."""

import asyncio
import logging
import time
import weakref

from meshserve.serving.config.server import ServerConfig
from meshserve.serving.frontend.metrics import Metrics
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.outputs import RequestOutput

logger = logging.getLogger(__name__)

_STATS_SECONDS = 10
_MOST_PATH_CHARACTERS = 200


class RequestLog:
    """Logs users' text, quoted and cut to `max_log_len`."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._unlogged = {path.strip() for path in config.disable_access_log_for_endpoints.split(",")}
        # By sample, its text so far.
        self._texts: weakref.WeakKeyDictionary[Generation, dict[int, str]] = weakref.WeakKeyDictionary()

    def access(self, client: str, method: str, path: str, status: object, seconds: float, request_id: str) -> None:
        if not (self._config.disable_uvicorn_access_log or path in self._unlogged):
            target = f"{method} {path}"[:_MOST_PATH_CHARACTERS]
            logger.info("%s %a %s in %.0f ms, id %s", client, target, status, 1000 * seconds, request_id)

    async def throughput(self, metrics: Metrics) -> None:
        """Logs a line for every few seconds in which there was work, and one more. It runs until it is cancelled."""
        before = dict(metrics.counts)
        then = time.monotonic()
        was_busy = False
        while not self._config.disable_log_stats:
            await asyncio.sleep(_STATS_SECONDS)
            new = {name: count - before[name] for name, count in metrics.counts.items()}
            seconds = time.monotonic() - then
            before = dict(metrics.counts)
            then += seconds
            load = metrics.load
            is_busy = bool(any(new.values()) or load.running or load.waiting)
            if is_busy or was_busy:
                logger.info(
                    "Tokens a second: %.1f of prompts, %.1f generated. Samples: %d running, %d waiting. "
                    "KV cache: %.0f%% in use, %.0f%% hits.",
                    new["prompt_tokens"] / seconds, new["generation_tokens"] / seconds, load.running, load.waiting,
                    100 * load.pages_in_use / metrics.num_pages,
                    100 * new["prefix_cache_hits"] / max(new["prefix_cache_queries"], 1),
                )  # fmt: skip
            was_busy = is_busy

    def requests(self, generations: list[Generation]) -> None:
        most = self._config.max_log_len
        for generation in generations if self._config.enable_log_requests else ():
            prompt = generation.prompt.text or generation.prompt.token_ids
            # Stop strings and schemas are the user's text too.
            settings = f", with {generation.params!r}" if most is None else ""
            logger.info("Request %r: %r%s", generation.request_id, prompt[:most], settings)

    def output(self, generation: Generation, result: RequestOutput) -> None:
        for output in result.outputs if self._config.enable_log_outputs else ():
            texts = self._texts.setdefault(generation, {})
            before = texts.get(output.index, "")
            texts[output.index] = text = (before + output.text)[: self._config.max_log_len]
            if self._config.enable_log_deltas:
                text = text[len(before) :]
            if output.finish_reason or (text and self._config.enable_log_deltas):
                logger.info("Output %d of request %r: %r", output.index, result.request_id, text)
