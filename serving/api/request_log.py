"""The log of prompts and outputs, which is off unless the flags ask for it."""

import logging
import weakref

from meshserve.serving.config.server import ServerConfig
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.outputs import RequestOutput

logger = logging.getLogger(__name__)


class RequestLog:
    """Logs users' text, quoted and cut to `max_log_len`."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        # By sample, its text so far.
        self._texts: weakref.WeakKeyDictionary[Generation, dict[int, str]] = weakref.WeakKeyDictionary()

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
