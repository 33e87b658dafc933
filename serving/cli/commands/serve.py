"""`meshserve serve` runs the server on the first host, and only its own ranks on any other."""

import argparse
import signal

from meshserve.serving.cli.exit import exit_now
from meshserve.serving.cli.flags import add_engine_arguments, add_options, add_vllm_flags, apply_vllm_flags, fields_of
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.config.server import ServerConfig
from meshserve.serving.util import checks

DESCRIPTION = "Serve a model over OpenAI's and Anthropic's HTTP APIs and gRPC. Takes vLLM's flags."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, model_required=False)
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same as the positional")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags, which the command line overrides")
    add_options(parser.add_argument_group("server"), ServerConfig)
    add_vllm_flags(parser)
    parser.set_defaults(check=read_configs)


def run(arguments: argparse.Namespace) -> None:
    engine, server = read_configs(arguments)
    # SIGUSR1 asks for stack dumps. Until that handler is installed, the signal's default would end the process.
    signal.signal(signal.SIGUSR1, lambda *_: None)
    if engine.node_rank:
        from meshserve.serving.cluster.follower import follow

        follow(engine, engine.open_folder())
    else:
        from meshserve.serving.api.server import serve

        serve(engine, server)
    exit_now(0)


def read_configs(arguments: argparse.Namespace) -> tuple[EngineConfig, ServerConfig]:
    """Raises one ValueError for all that is wrong with the flags."""
    arguments.model = arguments.model or arguments.model_flag
    if not arguments.model:
        arguments.command.error("name the model, before any flag that takes several values, or with --model")
    problems = checks.Problems()
    with problems.noting():
        apply_vllm_flags(arguments)
    with problems.noting():
        engine = EngineConfig(**fields_of(EngineConfig, arguments))
    with problems.noting():
        server = ServerConfig(**fields_of(ServerConfig, arguments))
        if server.adapter_paths(arguments.model) and not getattr(arguments, "enable_lora", False):
            problems.append("--lora-modules needs --enable-lora")
        if server.headless and not getattr(arguments, "node_rank", 0):
            problems.append("--headless needs a --node-rank above 0, since the first host always serves")
    problems.raise_any()
    return engine, server
