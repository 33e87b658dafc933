"""Command-line flags: from the settings' dataclasses, and from the command lines that people wrote for vLLM."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import re
import typing
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from meshserve.serving.vllm_arguments import IGNORED, IGNORED_SWITCHES, IGNORED_VALUES, UNSUPPORTED

logger = logging.getLogger(__name__)

_SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "quantization": "-q",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "nnodes": "-n",
    "node_rank": "-r",
    "compilation_config": "-cc",
    "optimization_level": "-O",
}
# vLLM's values that come to the same as leaving the flag out.
_MEANING_THE_DEFAULT = {
    "attention_backend": ("flash_attn", "flashinfer", "flex_attention", "triton_attn", "xformers"),
    "load_format": ("hf", "fastsafetensors", "runai_streamer"),
    "max_model_len": ("auto", "-1"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(group: Any, settings: type, only: Container[str] | None = None) -> None:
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
        elif option.name == "limit_mm_per_prompt":
            details["type"] = limits
        elif option.name in _MEANING_THE_DEFAULT:
            details["type"] = _or_default(details["type"], _MEANING_THE_DEFAULT[option.name])
        group.add_argument(*_spellings(option.name), default=argparse.SUPPRESS, help=description, **details)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for name in IGNORED_SWITCHES:
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, **hidden)
    for name in (*IGNORED_VALUES, *UNSUPPORTED, "hf_token"):
        several = name in ("cudagraph_capture_sizes", "ignore_patterns")
        parser.add_argument(*_spellings(name), nargs="+" if several else None, **hidden)


def apply_vllm_flags(arguments: argparse.Namespace) -> None:
    given = vars(arguments)
    for name in UNSUPPORTED.keys() & given.keys():
        if str(given[name]) not in map(str, UNSUPPORTED[name]):
            raise ValueError(f"{flag(name)} {given[name]!r} is not supported")
    if ignored := [flag(name) for name in given if name in IGNORED]:
        logger.warning("Ignoring vLLM flags that have no effect in meshserve: %s", ", ".join(ignored))
    if "hf_token" in given:
        os.environ["HF_TOKEN"] = given["hf_token"]


def normalized(words: list[str]) -> list[str]:
    """As vLLM does, takes underscores for dashes, and the flags in a --config file as defaults."""
    end = words.index("--") if "--" in words else len(words)
    flags = [re.sub(r"^--\w[\w-]*(?==|$)", lambda name: name[0].replace("_", "-"), word) for word in words[:end]]
    flags = _undotted(flags)
    flags = [part for word in flags for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    if "--config" in flags[:-1]:
        at = flags.index("--config")
        file, rest = Path(flags[at + 1]), flags[:at] + flags[at + 2 :]
        given = {word.partition("=")[0] for word in rest}
        first_flag = next((n for n, word in enumerate(rest) if word.startswith("-")), len(rest))
        flags = rest[:first_flag] + _from_file(file, given) + rest[first_flag:]
    return flags + words[end:]


def fields_of(record: type, arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(record) if field.name in arguments
    }


def _undotted(words: list[str]) -> list[str]:
    """vLLM sets one field of a JSON flag as --flag.field VALUE."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        if not (dotted := re.fullmatch(r"--([\w-]+)\.([\w.-]+)(?:=(.*))?", word, re.DOTALL)):
            plain.append(word)
            continue
        *parents, key = dotted[2].split(".")
        fields, value = objects.setdefault(flag(dotted[1]), {}), next(remaining, "") if dotted[3] is None else dotted[3]
        for parent in parents:
            fields = fields.setdefault(parent, {})
        with contextlib.suppress(ValueError):
            value = json.loads(value)
        fields[key] = value
    return plain + [f"{name}={json.dumps(fields)}" for name, fields in objects.items()]


def _from_file(file: Path, given: Container[str]) -> list[str]:
    import yaml

    try:
        settings = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        # The error's own text quotes the file, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"{file} is not valid YAML" + (f", at line {mark.line + 1}" if mark else "")) from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must map the names of flags to their values")
    words = []
    for name, value in settings.items():
        if value is None or (spelt := flag(str(name))) in given:
            continue
        if isinstance(value, bool):
            words.append(spelt if value else spelt.replace("--", "--no-"))
        elif isinstance(value, list) and not spelt.startswith("--allowed-"):
            words += [f"{spelt}={item}" for item in value]
        else:
            words.append(f"{spelt}={json.dumps(value) if isinstance(value, list | dict) else value}")
    return words


def _or_default(read: Callable[[str], Any], synonyms: Container[str]) -> Callable[[str], Any]:
    def value(text: str) -> Any:
        return None if text.lower() in synonyms else read(text)

    return value


def _spellings(name: str) -> list[str]:
    return [flag(name), *filter(None, [_SHORT_FLAGS.get(name)])]


def count(text: str) -> int:
    """Also takes vLLM's 32k for 32,000 and 32K for 32,768."""
    units = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
    return int(float(text[:-1]) * units[text[-1]]) if re.fullmatch(r"[\d.]+[kmgKMG]", text) else int(text)


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None


def limits(text: str) -> Any:
    """Also takes the older image=2,video=0."""
    if re.fullmatch(r"\w+=\d+(,\s*\w+=\d+)*", text):
        return {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", text)}
    return json.loads(text)


# argparse names the function in its error.
_READERS: dict[Any, Any] = {int: count, list: json_value, dict: json_value}
