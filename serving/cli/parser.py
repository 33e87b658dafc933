"""The entry point of `meshserve`: it parses the command line, runs the command, and prints an error as one line."""

import argparse
import os
import signal
import sys

import meshserve
from meshserve.serving.cli.commands import bench, bench_serve, convert, doctor, generate, plan, serve, tune
from meshserve.serving.cli.config_file import flags_from_file
from meshserve.serving.cli.exit import exit_now
from meshserve.serving.cli.flags import normalized
from meshserve.serving.protocol.engine_messages import EngineError
from meshserve.serving.util import checks
from meshserve.serving.util.console import show_logs

_COMMANDS = {
    "generate": generate,
    "serve": serve,
    "bench": bench,
    "bench serve": bench_serve,
    "convert": convert,
    "tune": tune,
    "plan": plan,
    "doctor": doctor,
}


def main() -> None:
    show_logs()
    try:
        arguments = parse(sys.argv[1:])
        arguments.run(arguments)
    except (KeyboardInterrupt, BrokenPipeError) as error:
        # An orderly exit would wait for a compile in progress, and there is nothing to save.
        os._exit(128 + (signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGPIPE))
    except (ValueError, OSError, EngineError) as error:
        print(f"meshserve: error: {error}", file=sys.stderr)
        exit_now(1)


def parse(words: list[str]) -> argparse.Namespace:
    """Parses the words after `meshserve`. The result also has the command's `run`, and its parser as `command`."""
    if words[:2] == ["bench", "serve"]:
        words = ["bench serve", *words[2:]]
    parser, commands = _build_parsers()
    if words and (command := commands.get(words[0])):
        words = normalized(words, lambda file, given: flags_from_file(file, command, given))
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        # The value of a misspelt flag could be an API key.
        named = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        problems = checks.Problems([f"unrecognized arguments: {' '.join(named or unknown)}"])
        if "check" in arguments and (arguments.model or arguments.model_flag):
            with problems.noting():
                arguments.check(arguments)
        arguments.command.error(str(problems))
    return arguments


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the top-level parser, and each command's by name."""
    parser = argparse.ArgumentParser(prog="meshserve", description="Language-model serving in JAX on GPU meshes.")
    parser.add_argument("--version", action="version", version=f"meshserve {meshserve.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # An abbreviation that works today could become ambiguous with the next flag.
        command = commands.add_parser(name, help=module.DESCRIPTION, description=module.DESCRIPTION, allow_abbrev=False)
        command.set_defaults(run=module.run, command=command)
        module.add_arguments(command)
    return parser, commands.choices
