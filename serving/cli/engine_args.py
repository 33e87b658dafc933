"""vLLM's `EngineArgs` and `FlexibleArgumentParser`, for scripts that have command lines of their own."""

import argparse
import dataclasses
import sys
from typing import Any, Self

from meshserve.serving.cli.config_file import flags_from_file
from meshserve.serving.cli.flags import MODEL_HELP, add_options, add_vllm_flags, fields_of, normalized
from meshserve.serving.config.engine import SHORTHANDS, EngineConfig
from meshserve.serving.config.server import ServerConfig
from meshserve.serving.config.vllm_arguments import IGNORED, SERVER_ONLY, UNSUPPORTED

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(EngineConfig) if field.metadata}
_VLLM_NAMES = *SHORTHANDS, *IGNORED, *SERVER_ONLY, *UNSUPPORTED
_SERVER_FLAGS = "disable_log_requests", "disable_log_stats", "enable_log_requests", "served_model_name"
_Fields: Any = dataclasses.make_dataclass(
    "_Fields",
    [
        ("model", Any, None),
        *((name, Any, default) for name, default in _DEFAULTS.items()),
        # Out of the repr, where they would bury the rest and show the token.
        *((name, Any, dataclasses.field(default=None, repr=False)) for name in _VLLM_NAMES),
    ],
)


class EngineArgs(_Fields):
    """A dataclass of all the arguments that `LLM` takes. They are checked when an engine is started with them."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds --model and a flag for each other argument. `LLM(**vars(parser.parse_args()))` takes the result."""
        parser.add_argument("--model", help=MODEL_HELP)
        add_options(parser.add_argument_group("engine"), EngineConfig)
        add_options(parser, ServerConfig, _SERVER_FLAGS)
        add_vllm_flags(parser)
        parser.set_defaults(**{name: list(it) if isinstance(it, tuple) else it for name, it in _DEFAULTS.items()})
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**fields_of(cls, args))


class AsyncEngineArgs(EngineArgs):
    """The same, for `AsyncLLM`."""


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A parser that also takes underscores for dashes, dotted flags and a --config file, as `meshserve serve` does."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        own = {word for word in words if word.partition("=")[0] in self._option_string_actions}
        try:
            words = normalized(words, lambda file, given: flags_from_file(file, self, given), own)
        except ValueError as error:
            self.error(str(error))
        return super().parse_args(words, namespace)
