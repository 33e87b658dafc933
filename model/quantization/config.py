"""The `quantization_config` of the three families of FP8 checkpoints."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from meshserve.kernels_pallas.fp8.interface import Activations
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.quantization.fp8 import Fp8Scheme

_ANY_LAYER = "Linear"
_HEAD = "lm_head"
_REMEDY = "use an FP8 or 16-bit release of this model"


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's `quantization_config`: which modules are FP8, and in what scheme."""

    method: str
    # Each scheme with the modules that it is for.
    groups: tuple[tuple[tuple[str, ...], Fp8Scheme], ...]
    skipped: tuple[str, ...]

    def scheme_for(self, module: str) -> Fp8Scheme | None:
        """Returns the scheme that the module has if it is FP8, whatever the skip list says."""
        named = [scheme for targets, scheme in self.groups if _matches(module, targets)]
        return next(iter(named or (scheme for targets, scheme in self.groups if _ANY_LAYER in targets)), None)

    def expected_for(self, module: str) -> Fp8Scheme | None:
        """Returns the module's scheme by the config alone, for when there are no tensors to look at."""
        return None if _matches(module, self.skipped) else self.scheme_for(module)


# What `quantization="fp8"` makes of a 16-bit model, spelt as a converted checkpoint records it.
ROW_SCALED_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "group_0": {
            "targets": [_ANY_LAYER],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True},
            "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
        }
    },
    "ignore": [_HEAD],
}


def find_quantization(folder: ModelFolder) -> Quantization | None:
    """Reads the settings from wherever the checkpoint's writer put them."""
    for config in (folder.config, folder.config.section("text_config")):
        # The second is what early releases of compressed-tensors wrote.
        if stored := config.get("quantization_config") or config.get("compression_config"):
            return read_quantization(stored)
    if folder.has("hf_quant_config.json"):
        algorithm = folder.read_json("hf_quant_config.json").get("quantization", {}).get("quant_algo")
        if algorithm:
            raise ValueError(
                f"quantization 'modelopt' ({algorithm}, by hf_quant_config.json) is not supported; {_REMEDY}"
            )
    if folder.config.get("quantization"):
        raise ValueError(f"MLX's quantization is not supported; {_REMEDY}")
    return None


def read_quantization(stored: Any) -> Quantization:
    if not isinstance(stored, Mapping):
        raise ValueError("quantization_config must be an object")
    if (method := stored.get("quant_method")) not in _METHODS:
        raise ValueError(f"quantization {method!r} is not supported, only FP8 as {', '.join(_METHODS)}; {_REMEDY}")
    return _METHODS[method](stored)


def _fbgemm(stored: Mapping[str, Any]) -> Quantization:
    scheme = Fp8Scheme(activations=Activations(cap=float(stored.get("activation_scale_ub") or 1200)))
    return Quantization("fbgemm_fp8", (((_ANY_LAYER,), scheme),), (_HEAD, *_names(stored, "modules_to_not_convert")))


def _fp8(stored: Mapping[str, Any]) -> Quantization:
    skipped = _HEAD, *_names(stored, "ignored_layers"), *_names(stored, "modules_to_not_convert")
    return Quantization("fp8", (((_ANY_LAYER,), Fp8Scheme(_block(stored.get("weight_block_size")))),), skipped)


def _compressed_tensors(stored: Mapping[str, Any]) -> Quantization:
    if stored.get("transform_config") or (stored.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError(f"compressed-tensors with rotated or packed sparse weights is not supported; {_REMEDY}")
    groups = []
    for group in (stored.get("config_groups") or {}).values():
        weights = group["weights"]
        inputs = group.get("input_activations") or {}
        kind = f"{weights['type']}{weights['num_bits']} by {weights['strategy']}"
        if (
            kind not in ("float8 by tensor", "float8 by channel", "float8 by block")
            or weights.get("symmetric") is False
        ):
            raise ValueError(f"compressed-tensors with weights in {kind} is not supported; {_REMEDY}")
        block = _block(weights["block_structure"]) if weights["strategy"] == "block" else None
        groups.append((_names(group, "targets"), Fp8Scheme(block, Activations(rounded=inputs.get("type") == "float"))))
    return Quantization("compressed-tensors", tuple(groups), _names(stored, "ignore"))


_METHODS: dict[Any, Callable[[Mapping[str, Any]], Quantization]] = {
    "fbgemm_fp8": _fbgemm,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
}


def _block(sizes: Any) -> tuple[int, int] | None:
    if sizes is None:
        return None
    if len(sizes) != 2 or any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError(f"an FP8 block must be two positive integers, not {sizes!r}")
    return tuple(sizes)


def _names(stored: Mapping[str, Any], key: str) -> tuple[str, ...]:
    names = stored.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} must be a list of module names")
    try:
        for name in names:
            _matches("", [name])
    except re.error as error:
        raise ValueError(f"{key} has a pattern that is not valid: {error}") from None
    return tuple(names)


def _matches(module: str, names: Iterable[str]) -> bool:
    """Whether a name selects the module: a regular expression after "re:", or else whole parts of its path."""
    return any(re.match(name[3:], module) if name.startswith("re:") else f".{name}." in f".{module}." for name in names)
