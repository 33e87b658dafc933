"""Which family a checkpoint belongs to."""

from collections.abc import Callable
from typing import NamedTuple

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.text import llama
from meshserve.model.text.decoder import DecoderConfig

# By the `model_type` of config.json.
_FAMILIES = {"llama": llama}


class Architecture(NamedTuple):
    config: DecoderConfig
    # From a weight's path in the decoder to its name in a checkpoint.
    stored_name: Callable[[str], str]


def read_architecture(folder: ModelFolder) -> Architecture:
    stored = folder.config
    try:
        if (model_type := stored.get("model_type")) not in _FAMILIES:
            raise ValueError(
                f"model_type {model_type!r} is not supported; the supported ones are {', '.join(_FAMILIES)}"
            )
        if stored.get("quantization_config"):
            raise ValueError("quantized checkpoints are not supported; use the 16-bit release of this model")
        family = _FAMILIES[model_type]
        return Architecture(family.read_config(stored), family.stored_name)
    except KeyError as error:
        raise ValueError(f"{folder.path / 'config.json'}: {error} is missing") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder.path / 'config.json'}: {error}") from None
