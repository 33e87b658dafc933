"""The `meshserve` command. Each subcommand imports what it needs only when it runs."""

import argparse
import dataclasses
import json
import os
import signal
import sys
import typing
from pathlib import Path
from typing import Any

import meshserve
from meshserve.serving import checks
from meshserve.serving.config import EngineConfig
from meshserve.serving.console import show_logs
from meshserve.serving.messages import EngineError
from meshserve.serving.planning.devices import CARDS
from meshserve.serving.sampling_params import SamplingParams

# Prompts, tokens in, tokens out.
_BENCH_LOADS = {"throughput": (32, 128, 64), "latency": (1, 32, 64)}
_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}
_MODEL_HELP = "a hub name, or a folder with config.json and weights"


def main() -> None:
    arguments, unknown = _parser().parse_known_args()
    if unknown:
        arguments.command.error(f"unrecognized arguments: {' '.join(unknown)}")
    show_logs()
    try:
        arguments.run(arguments)
    except (KeyboardInterrupt, BrokenPipeError) as error:
        # An orderly exit would wait for a compile in progress, and there is nothing to save.
        os._exit(128 + (signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGPIPE))
    except (ValueError, OSError, EngineError) as error:
        sys.exit(f"meshserve: error: {error}")


def _generate(arguments: argparse.Namespace) -> None:
    params = SamplingParams(**_fields_of(SamplingParams, arguments))
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    llm = meshserve.LLM(**_fields_of(EngineConfig, arguments))
    as_chat = not arguments.raw and llm.get_tokenizer().chat_template
    for result in llm.stream([{"role": "user", "content": prompt}] if as_chat else prompt, params):
        print(result.outputs[0].text, end="", flush=True)
    print(flush=True)


def _serve(arguments: argparse.Namespace) -> None:
    from meshserve.serving.api.server import serve

    port = checks.integer("--grpc-port", arguments.grpc_port, 0, 65535)
    serve(EngineConfig(**_fields_of(EngineConfig, arguments)), arguments.host, port)


def _bench(arguments: argparse.Namespace) -> None:
    from meshserve.serving.bench.offline import benchmark
    from meshserve.serving.bench.work import Load

    given = {name: value for name in Load._fields if (value := getattr(arguments, name)) is not None}
    for name, value in (given | {"num_iters": arguments.num_iters}).items():
        checks.integer(_flag(name), value, 1)
    names = [arguments.load] if arguments.load else _BENCH_LOADS
    loads = {name: Load(*_BENCH_LOADS[name])._replace(**given) for name in names}
    report = benchmark(_fields_of(EngineConfig, arguments), loads, arguments.num_iters)
    print(json.dumps(dataclasses.asdict(report), indent=2) if arguments.json else report)


def _convert(arguments: argparse.Namespace) -> None:
    from meshserve.serving.convert import convert

    config = EngineConfig(**_fields_of(EngineConfig, arguments))
    convert(config, Path(arguments.destination).expanduser(), overwrite=arguments.overwrite)


def _plan(arguments: argparse.Namespace) -> None:
    from meshserve.serving.planning.report import plan_report

    report = plan_report(EngineConfig(**_fields_of(EngineConfig, arguments)), arguments.device)
    print(json.dumps(dataclasses.asdict(report), indent=2) if arguments.json else report)
    sys.exit(0 if report.fits else 1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshserve", description="Language-model serving in JAX on GPU meshes.")
    parser.add_argument("--version", action="version", version=f"meshserve {meshserve.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, description: str) -> argparse.ArgumentParser:
        # An abbreviation that works today could become ambiguous with the next flag.
        subparser = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        subparser.set_defaults(run=run, command=subparser)
        return subparser

    generate = command("generate", _generate, "Answer one prompt, streaming the text to standard output.")
    _add_engine_arguments(generate)
    generate.add_argument("prompt", help="the text, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    generate.add_argument("--max-tokens", type=int, default=256, help="default: %(default)s")
    generate.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest token")
    generate.add_argument("--top-p", type=float, default=1.0, help="default: %(default)s")
    generate.add_argument("--top-k", type=int, default=0, help="default: 0, no limit")
    generate.add_argument("--stop", action="append", help="a string that ends the output; may be repeated")

    serve = command("serve", _serve, "Serve a model over gRPC.")
    _add_engine_arguments(serve)
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    serve.add_argument("--grpc-port", type=int, default=50051, help="0 picks a free port (default: %(default)s)")

    bench = command("bench", _bench, "Measure offline throughput and latency against the machine's limits.")
    bench.add_argument("load", nargs="?", choices=list(_BENCH_LOADS), help="default: both")
    _add_engine_arguments(bench)
    bench.add_argument("--num-prompts", type=int, help="default: 32 for throughput, 1 for latency")
    bench.add_argument("--input-len", type=int, help="default: 128 for throughput, 32 for latency")
    bench.add_argument("--output-len", type=int, help="default: 64")
    bench.add_argument("--num-iters", type=int, default=3, help="timed trials of each load (default: %(default)s)")
    bench.add_argument("--json", action="store_true", help="print the report as JSON")

    convert = command("convert", _convert, "Write a checkpoint with checksums, which loads on a mesh of any size.")
    convert.add_argument("model", metavar="SRC", help=_MODEL_HELP)
    convert.add_argument("destination", metavar="DST", help="the folder to make")
    convert.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto", help="default: as stored"
    )
    convert.add_argument("--quantize", dest="quantization", choices=["fp8"], help="store linear layers in 8 bits")
    convert.add_argument("--overwrite", action="store_true", help="replace a converted checkpoint at DST")
    _add_options(convert, {"revision", "download_dir", "load_timeout"})

    plan = command("plan", _plan, "Work out from config.json alone what fits on a mesh, and how fast it can go.")
    _add_engine_arguments(plan)
    plan.add_argument("--device", type=str.lower, choices=list(CARDS), help="default: this machine's")
    plan.add_argument("--json", action="store_true", help="print the plan as JSON")
    return parser


def _add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=_MODEL_HELP)
    _add_options(parser.add_argument_group("engine"), {option.name for option in dataclasses.fields(EngineConfig)})


def _add_options(group: Any, names: set[str]) -> None:
    for option in dataclasses.fields(EngineConfig):
        if not option.metadata or option.name not in names:
            continue
        kind = (typing.get_args(option.type) or [option.type])[0]
        flags = [_flag(option.name), *_SHORT_FLAGS.get(option.name, ())]
        description = option.metadata["help"] + ("" if option.default is None else f" (default: {option.default})")
        details: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            details = {"type": kind, "choices": option.metadata["choices"] or None}
        group.add_argument(*flags, default=argparse.SUPPRESS, help=description, **details)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _fields_of(record: type, arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(record) if field.name in arguments
    }


if __name__ == "__main__":
    main()
