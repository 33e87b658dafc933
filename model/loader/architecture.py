"""Finds a checkpoint's model family, and declares the model that its config calls for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from flax import nnx

from meshserve.kernels_pallas.four_bit.interface import LARGEST_GROUP
from meshserve.model.checkpoints.checkpoint import Checkpoint, open_checkpoint
from meshserve.model.checkpoints.folder import ModelFolder, StoredConfig
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.layers.activations import activation
from meshserve.model.layers.cache_scales import CACHE_SCALE_NAMES, HasCacheScales
from meshserve.model.layers.cache_spec import SharedKV
from meshserve.model.layers.config import DecoderConfig, DraftHeadConfig
from meshserve.model.layers.linear import Embedding, Linear
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.model.loader.pooler_tensors import label_token_ids, with_classifier_from_head, with_dense_modules
from meshserve.model.loader.unpacking import unpacked
from meshserve.model.pooling.tasks import read_pooling_config
from meshserve.model.quantization.config import OWN_QUANTIZATIONS, Quantization, find_quantization, read_quantization
from meshserve.model.quantization.four_bit import FourBitScheme
from meshserve.model.quantization.method import Scheme
from meshserve.model.quantization.stored import stored_scheme
from meshserve.model.text import eagle3
from meshserve.model.text.decoder import Decoder
from meshserve.model.text.families import TEXT_FAMILIES, Family
from meshserve.model.text.mtp import MtpConfig
from meshserve.model.vision.config import VisionConfig
from meshserve.model.vision.encoders import declare_encoder
from meshserve.model.vision.families import VISION_FAMILIES, read_vision_config
from meshserve.sharding.layout import stage_layers

# What the paths of a speculation head's weights begin with.
DRAFT_HEAD = "draft_head."
# Also the side of a block of scales, which then never straddles two devices.
_EIGHT_BIT_EXPERT_ALIGNMENT = 128
# What the 4-bit kernels tile by.
_FOUR_BIT_ALIGNMENT = 64
# vLLM's names for its kernels, which users pass as `quantization`, and the method that each reads.
_KERNEL_NAMES = {"awq_marlin": "awq", "gptq_marlin": "gptq", "modelopt_fp4": "modelopt"}


@dataclass(frozen=True)
class Architecture:
    """All that config.json says of a model: its decoder, image encoder, quantization and tensor names."""

    config: DecoderConfig
    family: Family
    vision: VisionConfig | None = None
    quantization: Quantization | None = None
    # Whether the weights are stored in 16 bits, and quantized as they load.
    quantizes: bool = False
    # The multi-token prediction head that its checkpoint has, whether or not it is loaded.
    mtp: MtpConfig | None = None
    language_model_only: bool = False

    @property
    def loaded_vision(self) -> VisionConfig | None:
        return None if self.language_model_only else self.vision

    def with_draft_head(self, head: DraftHeadConfig | None) -> "Architecture":
        return replace(self, config=replace(self.config, draft_head=head))

    def quantized(self, method: str = "fp8") -> "Architecture":
        """Returns the architecture with its weights quantized as they are read, which must be as floats."""
        return replace(self, quantization=read_quantization(OWN_QUANTIZATIONS[method]), quantizes=True)

    def stored_names(self, path: str, weight_slice: WeightSlice) -> list[str]:
        """Returns the names that a checkpoint may have for one slice of a weight."""
        *parents, leaf = path.split(".")
        if (pooler := self.config.pooler) and path.startswith("pooler."):
            return self.family.spellings(f"{pooler.dense[int(parents[-1])].name}.{leaf}")
        if weight_slice.module:
            parents[-1] = weight_slice.module
        # Of two tied tensors, either may be the one that was saved.
        tied = ["lm_head.weight"] if self.config.tied_head and path == "embed_tokens.weight" else []
        own = ".".join([*parents, leaf])
        if self.config.draft_head and own.startswith(DRAFT_HEAD):
            return self.config.draft_head.stored_names(own.removeprefix(DRAFT_HEAD))
        names = [own] if _is_vision(path) else list(map(self.family.stored_name, (own, *tied)))
        if pooler:
            return [spelling for name in names for spelling in self.family.spellings(name)]
        return [spelling for name in names for spelling in self.vision.stored_names(name)] if self.vision else names

    def open_checkpoint(self, folder: ModelFolder, load_format: str, readers: Readers) -> Checkpoint:
        if not (pooler := self.config.pooler):
            checkpoint = open_checkpoint(folder, load_format, readers)
            head = self.config.draft_head
            if isinstance(head, MtpConfig) and checkpoint.tensors.keys().isdisjoint(head.stored_names("fc.weight")):
                raise ValueError(f"{folder.path} was saved without its MTP head; use another release or method")
            return self.unpack(checkpoint)
        # Before any weight is downloaded.
        token_ids = label_token_ids(pooler, folder)
        head_names = self.stored_names(
            f"{'embed_tokens' if self.config.tied_head else 'lm_head'}.weight", WeightSlice(())
        )
        checkpoint = self.unpack(open_checkpoint(folder, load_format, readers))
        checkpoint = with_dense_modules(checkpoint, pooler, folder, readers)
        return with_classifier_from_head(checkpoint, pooler, ["lm_head.weight", *head_names], token_ids)

    def unpack(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the tensors that `stored_names` names, where it packs them differently."""
        return unpacked(checkpoint, self.config, self.quantization)

    def declare_stages(
        self, placements: Sequence[Placement], layer_counts: Sequence[int] = (), checkpoint: Checkpoint | None = None
    ) -> list[Decoder]:
        """Declares one pipeline stage for each placement."""
        spans = stage_layers(self.config.num_layers, len(placements), layer_counts)
        return [self.declare(placement, checkpoint, span) for placement, span in zip(placements, spans, strict=True)]

    def declare(self, placement: Placement, checkpoint: Checkpoint | None = None, span: range | None = None) -> Decoder:
        """Builds the model with shapes for weights. The checkpoint, or else the config, says what is quantized."""
        config = self.config
        vision = (
            declare_encoder(self.loaded_vision, config.hidden_size, placement)
            if self.loaded_vision and not (span and span.start)
            else None
        )
        for scheme in self.quantization.schemes if self.quantization else ():
            assert self.quantization
            if isinstance(scheme, FourBitScheme):
                group = math.gcd(scheme.group_size, LARGEST_GROUP)
                placement = replace(placement, mlp_alignment=max(placement.mlp_alignment, group, _FOUR_BIT_ALIGNMENT))
            elif scheme is self.quantization.default:
                config = _with_expert_alignment(config, _EIGHT_BIT_EXPERT_ALIGNMENT)
        model = self.family.build(config, placement, vision, span)
        if self.quantization:
            self._quantize_layers(model, checkpoint)
        if placement.fp8_cache and checkpoint:
            self._declare_cache_scales(model, checkpoint)
        if placement.narrow_dtype is not None:
            self._keep_narrow(model, Placement(placement.mesh, placement.narrow_dtype), checkpoint)
        return model

    def _quantize_layers(self, model: Decoder, checkpoint: Checkpoint | None) -> None:
        modules = dict(nnx.iter_modules(model))
        for path, layer in modules.items():
            if not (isinstance(layer, Linear) and type(layer) in (Linear, Embedding)):
                continue
            weight_path = ".".join(map(str, (*path, "weight")))
            names = [self.stored_names(weight_path, weight_slice) for weight_slice in layer.weight.slices]
            scheme, *others = {self._scheme(layer, weight_path, spellings, checkpoint) for spellings in names}
            if others:
                raise ValueError(
                    f"{', '.join(spellings[0] for spellings in names[:3])} run as one matmul, but are not quantized "
                    "alike; use another release of this model"
                )
            if scheme:
                setattr(modules[path[:-1]], str(path[-1]), scheme.declare(layer))

    def _declare_cache_scales(self, model: Decoder, checkpoint: Checkpoint) -> None:
        # A layer that reads another's cache would need that layer's scales.
        if any(isinstance(layer.mixer.cache_spec(model.placement), SharedKV) for layer in self.config.layers):
            return
        for path, layer in list(nnx.iter_modules(model)):
            paths = (".".join(map(str, (*path, name))) for name in CACHE_SCALE_NAMES)
            spellings = (self.stored_names(path, WeightSlice(())) for path in paths)
            if isinstance(layer, HasCacheScales) and all(checkpoint.tensors.keys() & names for names in spellings):
                layer.declare_cache_scales(model.placement)

    def _keep_narrow(self, model: Decoder, narrow: Placement, checkpoint: Checkpoint | None) -> None:
        for path, layer in list(nnx.iter_modules(model)):
            weight_path = ".".join(map(str, (*path, "weight")))
            if not (isinstance(layer, Linear) and type(layer) in (Linear, Embedding)) or _is_vision(weight_path):
                continue
            names = [self.stored_names(weight_path, weight_slice) for weight_slice in layer.weight.slices]
            if not checkpoint or all(checkpoint.tensors[checkpoint.find(*n)].dtype == narrow.dtype for n in names):
                layer.weight = narrow.weight(*layer.weight.slices)

    def _scheme(self, layer: Linear, path: str, names: list[str], checkpoint: Checkpoint | None) -> Scheme | None:
        """The scheme of one slice of a layer, which a checkpoint has under one of `names`."""
        assert self.quantization
        module = names[0].removesuffix(".weight")
        if module.startswith(eagle3.PREFIX):
            return None
        if checkpoint and not self.quantizes:
            name = checkpoint.find(*names)
            scheme = stored_scheme(checkpoint.tensors, name.removesuffix(".weight"), self.quantization)
        elif isinstance(layer, Embedding):
            scheme = self.quantization.named_scheme(module)
        else:
            # An image encoder is small, and loses more by rounding.
            scheme = None if _is_vision(path) else self.quantization.expected_for(module)
        if not scheme:
            return None
        if isinstance(layer, Embedding):
            # A token table can be looked up only if it has a byte for each entry, and a scale for each row.
            return scheme if scheme.codes_per_byte == 1 and scheme.tables[0].block is None else None
        return None if layer.inputs.stored_size % scheme.codes_per_byte else scheme


def _with_expert_alignment(config: DecoderConfig, alignment: int) -> DecoderConfig:
    layers = (
        replace(layer, experts=layer.experts and replace(layer.experts, alignment=alignment)) for layer in config.layers
    )
    return replace(config, layers=tuple(layers))


def _is_vision(path: str) -> bool:
    return path.startswith("vision.")


def _read_mtp(stored: StoredConfig, family: Family, config: DecoderConfig) -> MtpConfig | None:
    stored = StoredConfig(stored | stored.section("text_config"))
    if stored.get("num_nextn_predict_layers"):
        return MtpConfig(family.stored_name, config.num_layers)
    return MtpConfig(family.stored_name, None) if stored.get("mtp_num_hidden_layers") else None


def read_architecture(folder: ModelFolder, quantization: str | None = None) -> Architecture:
    """Reads the folder's config. `quantization` is the user's argument: fp8, or the checkpoint's own method."""
    vision = read_vision_config(folder)
    stored = vision.text if vision else folder.config
    with folder.config_error_context():
        if (model_type := stored.get("model_type")) not in TEXT_FAMILIES:
            known = ", ".join(TEXT_FAMILIES if vision else [*TEXT_FAMILIES, *VISION_FAMILIES])
            raise ValueError(f"model_type {model_type!r} is not supported; use a model of type {known}")
        family = TEXT_FAMILIES[model_type]
        found = find_quantization(folder)
        allowed = None, found and found.method, "fp8" if not found or "FP8" in found.formats else None
        if _KERNEL_NAMES.get(quantization or "", quantization) not in allowed:
            how = f"as {found.method}" if found else "unquantized"
            raise ValueError(f"quantization is {quantization}, but the model is stored {how}; leave it out")
        config = family.read_config(stored)
        if pooling := read_pooling_config(folder):
            config = replace(config, pooler=pooling.pooler)
        mtp = _read_mtp(stored, family, config)
        text_only = bool(vision) and folder.language_model_only
        architecture = Architecture(config, family, vision, found, mtp=mtp, language_model_only=text_only)
        activation(architecture.config.activation)
        return architecture.quantized() if quantization and not found else architecture
