"""Turns a --config file into the flags that it stands for.

YAML's own types would change what was typed: 3.10 is a float there, and 0123456 is octal. So the file is only parsed,
and each flag's declaration decides what its value means.
"""

import argparse
import json
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from meshserve.model.checkpoints.text_files import read_text
from meshserve.serving.cli.flags import count, json_value, length, limits
from meshserve.serving.config.options import flag
from meshserve.serving.config.vllm_arguments import IGNORED_LISTS, IGNORED_VALUES, UNSUPPORTED

_TAG = "tag:yaml.org,2002:"
_BOOLEANS = SafeConstructor.bool_values | {"1": True, "0": False}
# Leaving one of these out lets anyone in, or any host be fetched from, so a file cannot set it to nothing.
_RESTRICTIONS = "api_key", "allowed_media_domains"


class _FileError(Exception):
    """An error at one line of the file. It never quotes a value, which could be an API key."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def flags_from_file(file: Path, command: argparse.ArgumentParser, given: Container[str]) -> list[str]:
    """Returns the file's settings as flags of `command`, less those that are `given` on the command line."""
    try:
        root = yaml.compose(read_text(file), yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{file} must map the names of flags to their values")
        return list(_flags(root, command._option_string_actions, given))
    except _FileError as error:
        raise ValueError(f"{file}, {error}") from None
    except (yaml.YAMLError, RecursionError) as error:
        # The error's own text quotes the file.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"{file} is not valid YAML" + (f", at line {mark.line + 1}" if mark else "")) from None


def _flags(root: yaml.MappingNode, actions: dict[str, argparse.Action], given: Container[str]) -> Iterator[str]:
    by_setting: dict[str, list[str]] = {}
    for name, node in _entries(root).items():
        if (spelt := flag(name)) in given:
            continue
        action = actions.get(spelt)
        if _asks_for_default(node, action.dest if action else name):
            continue
        if action is None or spelt == "--config":
            raise _FileError(node, f"{name} is not a flag that this file can set")
        words = _words(name, action, node)
        if by_setting.setdefault(action.dest, words) != words:
            raise _FileError(node, f"{name} is set twice")
    return (word for words in by_setting.values() for word in words)


def _asks_for_default(node: yaml.Node, setting: str) -> bool:
    """Whether a value is null or blank, and may be taken for the default.

    A blank may not if it would turn TLS off, or if the comment after it could be a value that lacks its quotes.
    """
    if not _is_null(node) or setting in _RESTRICTIONS:
        return False
    after = (node.start_mark.buffer or "")[node.start_mark.pointer :]
    return bool(node.value) or not (setting.startswith("ssl_") or re.match(r"[ \t]*#\S", after))


def _words(name: str, action: argparse.Action, node: yaml.Node) -> list[str]:
    """The command-line words for one entry of the file."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    takes_json = action.type in (json_value, limits) or action.dest in (*IGNORED_VALUES, *IGNORED_LISTS, *UNSUPPORTED)
    if takes_json and not isinstance(node, yaml.ScalarNode):
        values = [json.dumps(_data(node))]
    elif not items and action.dest in _RESTRICTIONS:
        raise _FileError(node, f"{name} is empty; give it a value, or remove the line")
    elif len(items) > 1 and action.nargs != "+" and not isinstance(action, argparse._AppendAction):
        raise _FileError(node, f"{name} takes one value, not a list")
    elif action.nargs == 0:
        return _switch(name, action, node)
    elif action.dest == "lora_modules":
        values = [adapter for item in items for adapter in _adapters(name, item)]
    else:
        values = [_text(name, item) for item in items]
        if action.type in (count, length, int, float):
            values = [str(_data(item)) for item in items]
    return [f"{flag(name)}={value}" for value in values]


def _switch(name: str, action: argparse.Action, node: yaml.Node) -> list[str]:
    if (is_on := _BOOLEANS.get(_text(name, node).lower())) is None:
        raise _FileError(node, f"{name} must be true or false")
    return [flag(name)] if is_on else [_opposite(flag(name))] * (len(action.option_strings) > 1)


def _opposite(spelt: str) -> str:
    return "--" + spelt.removeprefix("--no-") if spelt.startswith("--no-") else "--no-" + spelt.removeprefix("--")


def _adapters(name: str, node: yaml.Node) -> list[str]:
    """Values for --lora-modules, from NAME=PATH, NAME: PATH or vLLM's {name: NAME, path: PATH}."""
    if not isinstance(node, yaml.MappingNode):
        return [_text(name, node)]
    entries = _entries(node)
    if entries.keys() & {"name", "path"}:
        return [json.dumps({key: _text(key, entries[key]) for key in ("name", "path") if key in entries})]
    return [json.dumps({"name": key, "path": _text(key, path)}) for key, path in entries.items()]


def _text(name: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.tag.startswith(_TAG):
        raise _FileError(node, f"{name} must be a plain value; put it in quotes if it starts with {{, [ or !")
    if _is_null(node):
        raise _FileError(node, f"{name} is empty; give it a value, in quotes if it starts with #, or remove the line")
    return node.value


def _data(node: yaml.Node) -> Any:
    """A value in JSON's types. What only YAML 1.1 takes for a date, an octal or a time of day stays text."""
    if isinstance(node, yaml.MappingNode):
        for key, value in (entries := _entries(node)).items():
            if _is_null(value) and not value.value:
                raise _FileError(value, f"{key} is empty; give it a value, in quotes if it starts with #, or null")
        return {key: _data(value) for key, value in entries.items()}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_data, node.value))
    assert isinstance(node, yaml.ScalarNode)
    if node.style is None and re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d+", node.value):
        # YAML 1.1 takes 1e6 for text.
        return float(node.value)
    is_typed = node.tag.removeprefix(_TAG) in ("null", "bool", "int", "float")
    if is_typed and not re.match(r"[-+]?0\d|.*:", node.value):
        return SafeConstructor().construct_object(node)
    return _text("this", node)


def _entries(mapping: yaml.MappingNode) -> dict[str, yaml.Node]:
    """A mapping's values by key. A key may override one that << merged in, but not one of the mapping's own."""
    own: dict[str, yaml.Node] = {}
    for key, value in mapping.value:
        if key.tag == f"{_TAG}merge":
            continue
        name = _text("a name", key)
        if yaml.serialize(own.setdefault(name, value)) != yaml.serialize(value):
            raise _FileError(key, f"{name} is set twice")
    # Merging rewrites the node, which an alias may bring here again.
    merged = yaml.MappingNode(mapping.tag, list(mapping.value))
    SafeConstructor().flatten_mapping(merged)
    return {_text("a name", key): value for key, value in merged.value}


def _is_null(node: yaml.Node) -> bool:
    return node.tag == f"{_TAG}null"
