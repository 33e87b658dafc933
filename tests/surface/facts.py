"""Lists the public surface as lines of text, so that a release's lines can be looked for in a later one.

To record a release, run `python -m tests.surface.facts` in its checkout, and keep the two files that it writes here.
"""

import argparse
import dataclasses
import inspect
import json
import pickle
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import meshserve
from meshserve.proto import generate_pb2
from meshserve.serving.cli import main
from tests.servers import Server, fetch
from tests.surface.bad_requests import BAD_REQUESTS
from tests.tiny_models import write_model

HERE = Path(__file__).parent
SERVER_FLAGS = "--served-model-name", "tiny", "alias", "--tool-call-parser", "hermes", "--stream-timeout", 2


def python_facts():
    for name in meshserve.__all__:
        kind = getattr(meshserve, name)
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__ if base.__module__ == "builtins")
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{field.name} is a field" for field in dataclasses.fields(kind))
        for member, value in inspect.getmembers(kind):
            if inspect.isfunction(value) and (member in ("__init__", "__enter__") or not member.startswith("_")):
                yield from _signature_facts(f"{name}.{member}", value)
            elif isinstance(value, property) and not member.startswith("_"):
                yield f"{name}.{member} is a property"


def _signature_facts(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    yield f"{name} requires {', '.join(required)}"
    for position, parameter in enumerate(parameters):
        if parameter.default is not parameter.empty:
            yield f"{name} takes {parameter.name}={parameter.default!r}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at {position}"


def flag_facts():
    """An engine's flags are also `LLM`'s arguments, under the names that they are stored by."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse,
        mock.patch.object(sys, "argv", ["meshserve"]),
    ):
        try:
            main()
        except SystemExit:
            parser = parse.call_args.args[0]
    [commands] = parser._subparsers._group_actions
    for command, subparser in commands.choices.items():
        for action in subparser._actions:
            takes = {0: "no value", None: "a value"}.get(action.nargs, action.nargs)
            spellings = [f"{spelling} sets {action.dest}" for spelling in action.option_strings] or [action.dest]
            yield from (f"{command} {spelling}, with {takes}" for spelling in spellings)
            yield from (f"{command} {action.dest} may be {choice}" for choice in action.choices or ())


def proto_facts():
    for message in generate_pb2.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            kind = field.message_type.name if field.message_type else field.type
            shape = "repeated" if field.is_repeated else "optional" if field.has_presence else "plain"
            yield f"{message.full_name}.{field.name} = {field.number}, {shape} {kind}"
    for enum in generate_pb2.DESCRIPTOR.enum_types_by_name.values():
        yield from (f"{enum.full_name}.{value.name} = {value.number}" for value in enum.values)
    for service in generate_pb2.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            output = "stream " * method.server_streaming + method.output_type.name
            yield f"{method.full_name}({method.input_type.name}) gives {output}"


def route_facts(url):
    document = json.loads(fetch(f"{url}/openapi.json")[1])
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            for body in re.findall(r"schemas/(\w+)", json.dumps(operation.get("requestBody"))):
                fields = document["components"]["schemas"][body]["properties"]
                yield from (f"{method.upper()} {path} takes {field}" for field in fields)
    yield f"GET /ping gives {fetch(f'{url}/ping')}"


def metric_facts(url):
    # A metric with labels appears with its first value.
    fetch(f"{url}/v1/completions", {"prompt": "Hi", "max_tokens": 2})
    text = fetch(f"{url}/metrics")[1]
    yield from re.findall(r"^# TYPE ((?:vllm|meshserve):.*)", text, re.MULTILINE)
    for name, labels in re.findall(r"^((?:vllm|meshserve):\w+)\{(.*)\}", text, re.MULTILINE):
        yield from (f"{name} has the label {label}" for label in re.findall(r'(\w+)="', labels))


def error_facts(url):
    for name, (path, body) in BAD_REQUESTS.items():
        status, text = fetch(url + path, body)
        # A message may gain this sentence, which agents look for.
        yield f"{name}: {status} " + re.sub(r"\. This model's maximum context length is \d+ tokens\.", "", text)


LOCAL_FACTS = {"python": python_facts, "flags": flag_facts, "proto": proto_facts}
SERVER_FACTS = {"routes": route_facts, "metrics": metric_facts, "errors": error_facts}


def stored_values():
    """One of each public type that users pickle, and the classes that a task queue pickles by name."""
    logprobs = [{7: meshserve.Logprob(-0.5, 1, "Hi")}]
    output = meshserve.CompletionOutput(0, "Hi", [7], -0.5, logprobs, "stop", "\n")
    structure = meshserve.StructuredOutputsParams(choice=["yes", "no"])
    return [
        meshserve.RequestOutput("0", "Say hi", [1, 2], [None, *logprobs], [output], True, 1),
        meshserve.SamplingParams(temperature=0.5, stop=["\n"], logit_bias={3: 1.0}, structured_outputs=structure),
        meshserve.GuidedDecodingParams(regex="a+"),
        meshserve.LoRARequest("name", 1, "folder"),
        meshserve.EngineError("it failed"),
        meshserve.LLM,
        meshserve.Client,
    ]


def record():
    facts = {part: sorted(set(read())) for part, read in LOCAL_FACTS.items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(write_model("llama3", Path(folder)), *SERVER_FLAGS) as server,
        meshserve.Client(server.address) as client,
    ):
        client.wait_until_ready(300)
        facts |= {part: sorted(set(read(server.url))) for part, read in SERVER_FACTS.items()}
    (HERE / f"{meshserve.__version__}.json").write_text(json.dumps(facts, indent=0) + "\n")
    (HERE / f"{meshserve.__version__}.pickle").write_bytes(pickle.dumps(stored_values()))


if __name__ == "__main__":
    record()
