"""Reads a checkpoint's quantization settings, as each format's writer spells them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from meshserve.kernels_pallas.fp8.interface import Activations
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.quantization.eight_bit import INT8, EightBitScheme
from meshserve.model.quantization.four_bit import MXFP4, NVFP4, WHOLE_ROW, FourBitScheme
from meshserve.model.quantization.method import Scheme
from meshserve.model.quantization.module_names import ModuleNames

_Stored = Mapping[str, Any]
_HEAD = "lm_head"
_REMEDY = "use a 16-bit, FP8, AWQ, GPTQ, compressed-tensors or NVFP4 release of this model"
_WEIGHTS_ONLY = Activations(rounded=False)


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's `quantization_config`: which modules are quantized, and in what scheme."""

    method: str
    # For any linear layer that `named` does not have.
    default: Scheme | None
    skipped: ModuleNames
    named: tuple[tuple[ModuleNames, Scheme], ...] = ()
    # What GPTQ's first format subtracts from each zero point.
    zero_point_offset: int = 0

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme for scheme in (self.default, *(scheme for _, scheme in self.named)) if scheme]

    @property
    def formats(self) -> str:
        """The formats of its numbers, for a message."""
        return " and ".join(dict.fromkeys(scheme.name for scheme in self.schemes)) or "unquantized"

    def named_scheme(self, module: str) -> Scheme | None:
        return next((scheme for names, scheme in self.named if module in names), None)

    def scheme_for(self, module: str) -> Scheme | None:
        """Returns the scheme that the module has if it is quantized, whatever the skip list says."""
        return self.named_scheme(module) or self.default

    def expected_for(self, module: str) -> Scheme | None:
        """Returns the module's scheme by the config alone, for when there are no tensors to look at."""
        return None if module in self.skipped else self.scheme_for(module)


def _group(targets: list[str], weights: _Stored, inputs: _Stored | None = None) -> _Stored:
    return {"targets": targets, "weights": {**weights, "symmetric": True}, "input_activations": inputs}


# What meshserve itself can make of a model, spelt as a converted checkpoint records it.
OWN_QUANTIZATIONS: dict[str, _Stored] = {
    "fp8": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {
            "group_0": _group(
                ["Linear"],
                {"type": "float", "num_bits": 8, "strategy": "channel"},
                {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
            )
        },
        "ignore": [_HEAD],
    },
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": {
            "group_0": _group(["Linear"], {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}),
            "group_1": _group([_HEAD, "embed_tokens"], {"type": "int", "num_bits": 8, "strategy": "channel"}),
        },
        "ignore": [],
    },
}


def find_quantization(folder: ModelFolder) -> Quantization | None:
    """Reads the settings from wherever the checkpoint's writer put them."""
    for config in (folder.config, folder.config.section("text_config")):
        # The second is what early releases of compressed-tensors wrote.
        if stored := config.get("quantization_config") or config.get("compression_config"):
            return read_quantization(stored)
    for name, method in {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}.items():
        if folder.has(name):
            return read_quantization({"quant_method": method, **folder.read_json(name)})
    if folder.config.get("quantization"):
        raise ValueError(f"MLX's quantization is not supported; {_REMEDY}")
    return None


def read_quantization(stored: Any) -> Quantization:
    if not isinstance(stored, Mapping):
        raise ValueError("quantization_config must be an object")
    # Some releases of ModelOpt and of bitsandbytes do not name themselves.
    signs = {"quant_algo": "modelopt", "load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
    method = stored.get("quant_method") or next((method for key, method in signs.items() if key in stored), None)
    method = "modelopt" if method == "modelopt_fp4" else method
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"quantization {method!r} is not supported; {_REMEDY}")
    try:
        return _METHODS[method](stored)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"quantization_config is not as {method} writes it ({error!r}); fetch it again") from None


def _unsupported(what: str) -> ValueError:
    return ValueError(f"{what} is not supported; {_REMEDY}")


def _fbgemm(stored: _Stored) -> Quantization:
    scheme = EightBitScheme(activations=Activations(cap=float(stored.get("activation_scale_ub") or 1200)))
    return Quantization("fbgemm_fp8", scheme, ModuleNames.of([_HEAD, *_names(stored, "modules_to_not_convert")]))


def _fp8(stored: _Stored) -> Quantization:
    skipped = ModuleNames.of([_HEAD, *_names(stored, "ignored_layers"), *_names(stored, "modules_to_not_convert")])
    return Quantization("fp8", EightBitScheme(_block(stored.get("weight_block_size"))), skipped)


def _awq(stored: _Stored) -> Quantization:
    if (bits := stored.get("bits", stored.get("w_bit", 4))) != 4:
        raise _unsupported(f"AWQ in {bits} bits")
    if (version := str(stored.get("version") or stored.get("format") or "gemm").lower()) != "gemm":
        raise _unsupported(f"AWQ's {version} packing")
    if stored.get("backend") == "llm-awq":
        raise _unsupported("llm-awq's packing")
    group_size = _group_size(stored.get("group_size", stored.get("q_group_size", 128)))
    substrings = [_HEAD, *_names(stored, "modules_to_not_convert")]
    skipped = ModuleNames(patterns=tuple(f".*{re.escape(name)}" for name in substrings))
    return Quantization("awq", FourBitScheme(group_size, has_zero_point=stored.get("zero_point", True)), skipped)


def _gptq(stored: _Stored) -> Quantization:
    packing = stored.get("checkpoint_format") or stored.get("format") or "gptq"
    if packing not in ("gptq", "gptq_v2") or stored.get("is_marlin_format"):
        raise _unsupported(f"GPTQ's {'marlin' if stored.get('is_marlin_format') else packing} packing")
    skipped = []
    named = []
    for pattern, changes in (stored.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            skipped.append(pattern[2:])
        else:
            named.append((ModuleNames(patterns=(pattern.removeprefix("+:"),)), _gptq_scheme({**stored, **changes})))
    head = frozenset(() if stored.get("lm_head") else [_HEAD])
    offset = int(packing == "gptq")
    return Quantization("gptq", _gptq_scheme(stored), ModuleNames(head, tuple(skipped)), tuple(named), offset)


def _gptq_scheme(stored: _Stored) -> Scheme:
    group_size = _group_size(stored.get("group_size", 128))
    # With one group, or groups that were fixed beforehand, the order of quantizing leaves no trace.
    if stored.get("desc_act") and group_size != WHOLE_ROW and not stored.get("static_groups"):
        raise _unsupported("GPTQ with act-order (desc_act)")
    return _integers("GPTQ", stored["bits"], group_size, is_symmetric=stored.get("sym", True))


def _integers(
    method: str, bits: int, group_size: int, *, is_symmetric: bool, activations: Activations = _WEIGHTS_ONLY
) -> Scheme:
    if bits == 4:
        return FourBitScheme(group_size, has_zero_point=not is_symmetric)
    if bits == 8 and is_symmetric:
        return EightBitScheme(None if group_size == WHOLE_ROW else (1, group_size), activations, INT8)
    raise _unsupported(f"{method} with {'' if is_symmetric else 'asymmetric '}weights in {bits} bits")


def _mxfp4(stored: _Stored) -> Quantization:
    skipped = ModuleNames.of(_names(stored, "modules_to_not_convert"))
    return Quantization("mxfp4", None, skipped, ((ModuleNames.of(["experts"]), MXFP4),))


def _compressed_tensors(stored: _Stored) -> Quantization:
    if stored.get("transform_config") or (stored.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _unsupported("compressed-tensors with rotated or packed sparse weights")
    if stored.get("format") == "marlin-24":
        raise _unsupported("compressed-tensors' marlin-24 packing")
    default = None
    named = []
    for group in (stored.get("config_groups") or {}).values():
        if group["weights"]:
            packing = group.get("format") or stored.get("format")
            if group["weights"]["num_bits"] == 4 and packing in ("int-quantized", "naive-quantized"):
                raise _unsupported(f"compressed-tensors with unpacked 4-bit weights ({packing}, as in W4A8)")
            scheme = _compressed_scheme(group["weights"], group.get("input_activations") or {})
            targets = _names(group, "targets")
            default = default or (scheme if "Linear" in targets else None)
            named.append((ModuleNames.of(targets), scheme))
    return Quantization("compressed-tensors", default, ModuleNames.of(_names(stored, "ignore")), tuple(named))


def _compressed_scheme(weights: _Stored, inputs: _Stored) -> Scheme:
    kind = f"{weights['type']}{weights['num_bits']} by {weights['strategy']}"
    is_symmetric = weights.get("symmetric") is not False
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _unsupported("compressed-tensors with act-order (actorder: group)")
    if kind in ("float8 by tensor", "float8 by channel", "float8 by block") and is_symmetric:
        block = _block(weights["block_structure"]) if weights["strategy"] == "block" else None
        return EightBitScheme(block, Activations(rounded=inputs.get("type") == "float"))
    if kind in ("int4 by group", "int4 by channel", "int8 by group", "int8 by channel", "int8 by tensor"):
        group_size = _group_size(weights["group_size"]) if weights["strategy"] == "group" else WHOLE_ROW
        # Activations that were calibrated with a zero point would lose a bit without it.
        activations = Activations(rounded=inputs.get("type") == "int" and inputs.get("symmetric") is not False)
        bits = weights["num_bits"]
        return _integers("compressed-tensors", bits, group_size, is_symmetric=is_symmetric, activations=activations)
    for name, scheme in {"float4 by tensor_group": NVFP4, "float4 by group": MXFP4}.items():
        if kind == name and weights.get("group_size") == scheme.group_size:
            return scheme
    raise _unsupported(f"compressed-tensors with {'' if is_symmetric else 'asymmetric '}weights in {kind}")


def _modelopt(stored: _Stored) -> Quantization:
    # hf_quant_config.json nests its settings, and config.json does not.
    settings = stored.get("quantization", stored)
    skipped = ModuleNames.of([*_names(settings, "exclude_modules"), *_names(settings, "ignore")])
    if settings.get("quant_algo") != "MIXED_PRECISION":
        return Quantization("modelopt", _modelopt_scheme(settings.get("quant_algo")), skipped)
    modules = defaultdict(list)
    for module, own in settings["quantized_layers"].items():
        modules[_modelopt_scheme(own["quant_algo"])].append(module)
    named = tuple((ModuleNames.of(names), scheme) for scheme, names in modules.items() if scheme)
    return Quantization("modelopt", None, skipped, named)


def _modelopt_scheme(algorithm: str | None) -> Scheme | None:
    """None is a model of which only the KV cache was calibrated."""
    fp8 = EightBitScheme()
    schemes = {None: None, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4, "FP8": fp8, "FP8_PER_CHANNEL_PER_TOKEN": fp8}
    if algorithm not in schemes:
        raise _unsupported(f"ModelOpt's {algorithm}")
    return schemes[algorithm]


_METHODS: dict[str, Callable[[_Stored], Quantization]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _group_size(size: Any) -> int:
    if type(size) is not int or (size != -1 and (size < 2 or size % 2)):
        raise ValueError(f"group_size must be -1 or a positive even number, not {size!r}")
    return WHOLE_ROW if size == -1 else size


def _block(sizes: Any) -> tuple[int, int] | None:
    if sizes is None:
        return None
    if len(sizes) != 2 or any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError(f"an FP8 block must be two positive integers, not {sizes!r}")
    return tuple(sizes)


def _names(stored: _Stored, key: str) -> list[str]:
    names = stored.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} must be a list of module names")
    return names
