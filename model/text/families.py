"""Which family a checkpoint belongs to, and the model that it calls for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from flax import nnx

from meshserve.kernels_pallas.fp8.product import FP8
from meshserve.model.checkpoints.checkpoint import Checkpoint
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.quantization import ROW_SCALED_FP8, Quantization, read_quantization
from meshserve.model.layers.fp8_linear import Fp8Linear, Fp8Scheme
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.weight import Part, Placement
from meshserve.model.text import llama
from meshserve.model.text.decoder import Decoder, DecoderConfig

# By the `model_type` of config.json.
_FAMILIES = {"llama": llama}


@dataclass(frozen=True)
class Architecture:
    config: DecoderConfig
    # From a weight's path in the decoder to its name in a checkpoint.
    stored_name: Callable[[str], str]
    quantization: Quantization | None = None
    # Whether the weights are stored in 16 bits, and quantized as they load.
    quantizes: bool = False

    def quantized(self) -> "Architecture":
        return (
            self if self.quantization else replace(self, quantization=read_quantization(ROW_SCALED_FP8), quantizes=True)
        )

    def stored_names(self, path: str, part: Part) -> list[str]:
        """The names that a checkpoint may have for one part of a weight."""
        *parents, module, leaf = path.split(".")
        # Of two tied tensors, either may be the one that was saved.
        tied = ["lm_head.weight"] if self.config.tied_head and path == "embed_tokens.weight" else []
        return [self.stored_name(name) for name in (".".join([*parents, part.module or module, leaf]), *tied)]

    def declare(self, place: Placement, checkpoint: Checkpoint | None = None) -> Decoder:
        """The model's shapes. Which layers are FP8 follows the checkpoint's tensors, or else its config."""
        model = Decoder(self.config, place)
        modules = dict(nnx.iter_modules(model)) if self.quantization else {}
        for path, layer in modules.items():
            if type(layer) is Linear:
                names = [
                    self.stored_names(".".join(map(str, (*path, "weight"))), part)[0] for part in layer.weight.parts
                ]
                scheme, *others = {self._scheme(name, checkpoint) for name in names}
                if others:
                    raise ValueError(
                        f"{', '.join(names)} run as one product, but are not quantized alike; "
                        "use another release of this model"
                    )
                if scheme:
                    setattr(modules[path[:-1]], str(path[-1]), Fp8Linear(layer, scheme))
        return model

    def _scheme(self, name: str, checkpoint: Checkpoint | None) -> Fp8Scheme | None:
        assert self.quantization
        module = name.removesuffix(".weight")
        if checkpoint is None or self.quantizes:
            return self.quantization.expected_for(module)
        return self.quantization.scheme_for(module) if checkpoint.tensors[checkpoint.find(name)].dtype == FP8 else None


def read_architecture(folder: ModelFolder, quantization: str | None = None) -> Architecture:
    """`quantization` is the user's: fp8, or the checkpoint's own method."""
    stored = folder.config
    try:
        if (model_type := stored.get("model_type")) not in _FAMILIES:
            raise ValueError(f"model_type {model_type!r} is not supported; use a model of type {', '.join(_FAMILIES)}")
        family, stored_quantization = _FAMILIES[model_type], stored.get("quantization_config")
        found = read_quantization(stored_quantization) if stored_quantization else None
        if quantization not in (None, "fp8", found and found.method):
            raise ValueError(f"the model is not stored as {quantization}; leave quantization out, or set it to fp8")
        architecture = Architecture(family.read_config(stored), family.stored_name, found)
        return architecture.quantized() if quantization else architecture
    except KeyError as error:
        raise ValueError(f"{folder.path / 'config.json'}: {error} is missing; fetch the file again") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{folder.path / 'config.json'}: {error}") from None
