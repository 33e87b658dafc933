"""Settings declared once, as dataclass fields that are checked and that become command-line flags."""

import os
from dataclasses import Field, field, fields
from typing import Any

from meshserve.serving.util import checks


def option(default: Any, description: str, *, choices: tuple[Any, ...] = (), least: int | None = None) -> Any:
    """Declares a dataclass field with its help text, and the choices or the minimum that `check_options` enforces."""
    metadata = {"help": description, "choices": choices, "least": least}
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_options(settings: Any) -> None:
    """Checks each field of a dataclass against its `option`, and stores it as a plain Python value."""
    problems = checks.Problems()
    for declared in fields(settings):
        with problems.noting():
            setattr(settings, declared.name, _checked(declared, getattr(settings, declared.name)))
    problems.raise_any()


def _checked(declared: Field[Any], value: Any) -> Any:
    rules = declared.metadata
    if value is None and declared.name != "seed":
        # Scripts written for vLLM pass None to mean the default.
        value = declared.default
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if declared.type is bool:
        value = checks.boolean(declared.name, value)
    if declared.type == dict | None and not isinstance(value, dict | None):
        raise ValueError(f"{declared.name} must be a dict, or a JSON object in a flag")
    if value is not None and rules.get("least") is not None:
        value = checks.integer(declared.name, value, rules["least"])
    if value is not None and rules.get("choices"):
        checks.one_of(declared.name, value, rules["choices"])
    return value
