"""Checks vLLM's arguments for pooling models, in their newer and older spellings."""

from collections.abc import Mapping
from typing import Any

from meshserve.model.pooling.tasks import POOLING_TYPES
from meshserve.serving.util import checks

# For each value of the older `task`, its `runner` and `convert`. A score comes from an embedder or a classifier.
TASKS = {
    "auto": ("auto", "auto"),
    "generate": ("generate", "auto"),
    "embed": ("pooling", "embed"),
    "embedding": ("pooling", "embed"),
    "classify": ("pooling", "classify"),
    "score": ("pooling", "auto"),
}
# From each key of `pooler_config` to the setting that it spells.
_POOLER_KEYS = {
    **dict.fromkeys(("pooling_type", "seq_pooling_type"), "pooling_type"),
    **dict.fromkeys(("use_activation", "normalize", "activation", "softmax"), "use_activation"),
    "dimensions": "dimensions",
}


def pooling_choices(runner: str, convert: str, task: str, pooler_config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings that a `ModelFolder` keeps under that name."""
    if task != "auto":
        if runner not in ("auto", TASKS[task][0]) or convert not in ("auto", TASKS[task][1]):
            raise ValueError(f"task is {task}, which runner or convert contradicts; leave task out")
        runner, convert = TASKS[task]
    if runner == "generate" and convert not in ("auto", "none"):
        raise ValueError(f"convert is {convert}, so runner cannot be generate")
    choices: dict[str, Any] = {"runner": runner, "convert": convert}
    for key, value in (pooler_config or {}).items():
        if value is None:
            continue
        checks.one_of("a key of pooler_config", key, list(_POOLER_KEYS))
        name = f"{key} in pooler_config"
        match setting := _POOLER_KEYS[key]:
            case "pooling_type":
                checks.one_of(name, value, list(POOLING_TYPES))
                choices[setting] = value
            case "use_activation":
                choices[setting] = checks.boolean(name, value)
            case _:
                choices[setting] = checks.integer(name, value, 1)
    return choices
