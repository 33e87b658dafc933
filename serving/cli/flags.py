"""Makes command-line flags from the config dataclasses, and accepts vLLM's other flags and spellings."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import logging
import re
import typing
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from meshserve.serving.config import environment
from meshserve.serving.config.engine import SHORTHANDS, EngineConfig, apply_shorthands
from meshserve.serving.config.options import flag
from meshserve.serving.config.vllm_arguments import (
    IGNORED,
    IGNORED_LISTS,
    IGNORED_SWITCHES,
    IGNORED_VALUES,
    UNSUPPORTED,
    refused,
)
from meshserve.serving.util import checks

logger = logging.getLogger(__name__)

MODEL_HELP = "a hub name, or a folder with config.json and weights"
_OTHER_SPELLINGS = {
    "tensor_parallel_size": "-tp",
    "quantization": "-q",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "speculative_config": "-sc",
    "gpu_memory_utilization": "--device-memory-utilization",
    # vLLM's alone.
    "api_server_count": "-asc",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "diffusion_config": "-dc",
    "optimization_level": "-O",
    "prefill_context_parallel_size": "-pcp",
}


def add_engine_arguments(parser: argparse.ArgumentParser, *, model_required: bool = True) -> None:
    parser.add_argument("model", help=MODEL_HELP, nargs=None if model_required else "?")
    add_options(parser.add_argument_group("engine"), EngineConfig)


def add_options(group: Any, settings: type, only: Container[str] | None = None) -> None:
    """Adds a flag for each `option` of a dataclass. Only flags that are given appear among the parsed arguments."""
    for option in dataclasses.fields(settings):
        if not option.metadata or (only is not None and option.name not in only):
            continue
        kind = (typing.get_args(option.type) or [option.type])[0]
        description = option.metadata["help"] + (
            "" if option.default in (None, (), "") else f" (default: {option.default})"
        )
        details: dict[str, Any] = {"type": _READERS.get(kind, kind)}
        if choices := option.metadata["choices"]:
            details["metavar"] = f"{{{','.join(map(str, choices))}}}"
        if kind is bool:
            details = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(option.type) is tuple:
            details |= {"nargs": "+", "action": "extend"}
        if option.name == "allowed_media_domains":
            details["type"] = _host
        elif option.name == "limit_mm_per_prompt":
            details["type"] = limits
        elif option.name == "max_model_len":
            details["type"] = length
        group.add_argument(*_spellings(option.name), default=argparse.SUPPRESS, help=description, **details)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Adds, hidden from --help, the vLLM flags that have no setting here."""
    takes = dict.fromkeys(IGNORED_SWITCHES, "switch") | dict.fromkeys(IGNORED_LISTS, "list")
    takes |= dict.fromkeys((*IGNORED_VALUES, *SHORTHANDS), "value") | {
        name: it.takes for name, it in UNSUPPORTED.items()
    }
    details: dict[str, Any] = {
        "switch": {"action": argparse.BooleanOptionalAction},
        "list": {"nargs": "+"},
        "value": {},
    }
    for name, kind in takes.items():
        own = details[kind] | ({"type": count} if name == "spec_tokens" else {})
        parser.add_argument(*_spellings(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **own)


def apply_vllm_flags(arguments: argparse.Namespace) -> None:
    """Warns of the ignored vLLM flags, applies its shorthands, and refuses all the unsupported ones at once."""
    given = vars(arguments)
    if ignored := [flag(name) for name in given if name in IGNORED]:
        logger.warning("Ignoring vLLM flags that have no effect in meshserve: %s", ", ".join(ignored))
    problems = checks.Problems(
        f"{flag(name)}{'' if given[name] is True else f' {given[name]!r}'} is not supported; {advice}"
        for name, advice in refused(given).items()
    )
    with problems.noting():
        given.update(apply_shorthands(given))
    with problems.noting():
        environment.check()
    problems.raise_any()


def normalized(
    words: list[str], read_config: Callable[[Path, Container[str]], list[str]], keep: Container[str] = ()
) -> list[str]:
    """Rewrites vLLM's spellings for argparse: underscores for dashes, dotted flags, and --config files.

    The words in `keep` are flags that really have an underscore.
    """
    end = words.index("--") if "--" in words else len(words)
    flags = [word if word in keep else _with_dashes(word) for word in words[:end]]
    flags = _undotted(flags)
    # With no value it asks for the stored token, which is the default.
    flags = [word for word, after in itertools.pairwise([*flags, "-"]) if (word, after[:1]) != ("--hf-token", "-")]
    flags = [part for word in flags for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    if flags.count("--config") > 1:
        raise ValueError("--config takes one file, and is given twice")
    if "--config" in flags[:-1]:
        at = flags.index("--config")
        rest = flags[:at] + flags[at + 2 :]
        from_file = read_config(Path(flags[at + 1]).expanduser(), {word.partition("=")[0] for word in rest})
        first_flag = next((n for n, word in enumerate(rest) if word.startswith("-")), len(rest))
        flags = rest[:first_flag] + from_file + rest[first_flag:]
    return flags + words[end:]


def fields_of(settings: type, arguments: argparse.Namespace) -> dict[str, Any]:
    """The parsed arguments that are fields of a dataclass, as its keyword arguments."""
    return {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(settings) if field.name in arguments
    }


def _with_dashes(word: str) -> str:
    return re.sub(r"^--\w[\w-]*(?==|$)", lambda name: name[0].replace("_", "-"), word)


def _undotted(words: list[str]) -> list[str]:
    """Gathers vLLM's `--flag.field VALUE` into one `--flag=JSON` for each flag."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        if not (dotted := re.fullmatch(r"(-[-a-z][\w-]*)\.([\w.+-]+)(?:=(.*))?", word, re.DOTALL)):
            plain.append(word)
            continue
        *parents, key = dotted[2].split(".")
        fields = objects.setdefault(dotted[1].replace("_", "-"), {})
        value = next(remaining, "") if dotted[3] is None else dotted[3]
        for parent in parents:
            if not isinstance(fields := fields.setdefault(parent, {}), dict):
                raise ValueError(f"{word} sets a field of {parent}, which has been given another value")
        with contextlib.suppress(ValueError):
            value = json.loads(value)
        fields[key] = value
    return plain + [f"{name}={json.dumps(fields)}" for name, fields in objects.items()]


def _spellings(name: str) -> list[str]:
    return [flag(name), *filter(None, [_OTHER_SPELLINGS.get(name)])]


def count(text: str) -> int:
    """Reads an integer, or vLLM's 32k for 32,000 and 32K for 32,768."""
    units = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
    return int(float(text[:-1]) * units[text[-1]]) if re.fullmatch(r"[\d.]+[kmgKMG]", text) else int(text)


def length(text: str) -> int | None:
    """Reads --max-model-len, where vLLM's `auto` is the default."""
    return None if text.lower() == "auto" else count(text)


def _host(text: str) -> str:
    if re.search(r"""[\s,"']""", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not one host; give each by itself, or as a list in a file")
    return text


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None


def limits(text: str) -> Any:
    """Reads --limit-mm-per-prompt, as JSON or as the older image=2,video=0."""
    if re.fullmatch(r"\w+=\d+(,\s*\w+=\d+)*", text):
        return {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", text)}
    return json.loads(text)


# argparse shows a reader's name in its errors, so these have no underscore.
_READERS: dict[Any, Any] = {int: count, list: json_value, dict: json_value}
