"""All the ways in which the families' image encoders differ, as data."""

from collections.abc import Callable
from dataclasses import dataclass

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.vision.tiling import Tiling

# transformers leaves out of a nested config whatever equals these.
_BASE_TOWER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_SIGLIP = _BASE_TOWER | {"image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_TOWER_DEFAULTS = {
    "clip_vision_model": _SIGLIP | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "siglip_vision_model": _SIGLIP,
    "idefics3_vision": _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
}
_LLAMA_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_TEXT_DEFAULTS = {
    "llama": _LLAMA_7B,
    "mistral": _LLAMA_7B | {"intermediate_size": 14336},
    "qwen2": _LLAMA_7B | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32},
}
CLIP_LARGE = {
    "model_type": "clip_vision_model",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}


@dataclass(frozen=True)
class TowerConfig:
    """The sizes and options of a CLIP or SigLIP vision transformer."""

    hidden_size: int
    mlp_size: int
    heads: int
    # Only the layers up to the one whose output is used.
    layers: int
    image_size: int
    patch_size: int
    activation: str
    norm_eps: float
    # CLIP has a class token and a norm before its first layer. SigLIP has a bias on its patches instead.
    is_clip: bool
    final_norm: bool = False

    @classmethod
    def read(cls, stored: StoredConfig, feature_layer: int = -1) -> "TowerConfig":
        """Reads a `vision_config`. `feature_layer` counts the embeddings as layer 0."""
        if (kind := stored.get("model_type")) not in _TOWER_DEFAULTS:
            raise ValueError(f"the vision tower {kind!r} is not supported, only CLIP and SigLIP")
        stored = StoredConfig(_TOWER_DEFAULTS[kind] | stored)
        outputs = stored.size("num_hidden_layers") + 1
        if type(feature_layer) is not int or not -outputs <= feature_layer < outputs:
            raise ValueError(f"features must come from one of the tower's layers, not from {feature_layer!r}")
        return cls(
            hidden_size=stored.size("hidden_size"),
            mlp_size=stored.size("intermediate_size"),
            heads=stored.size("num_attention_heads"),
            layers=feature_layer % outputs,
            image_size=stored.size("image_size"),
            patch_size=stored.size("patch_size"),
            activation=stored["hidden_act"],
            norm_eps=float(stored["layer_norm_eps"]),
            is_clip=kind == "clip_vision_model",
        )

    @property
    def side(self) -> int:
        """The number of patches along a tile's side."""
        return self.image_size // self.patch_size

    @property
    def tokens(self) -> int:
        return self.side**2 + self.is_clip


@dataclass(frozen=True)
class PatchTowerConfig:
    """The sizes that all vision transformers for images of any shape have."""

    hidden_size: int
    mlp_size: int
    heads: int
    layers: int
    patch_size: int
    activation: str
    rope_theta: float
    # The patches in a tile.
    tokens: int


@dataclass(frozen=True, eq=False)
class VisionConfig:
    """A vision-language model's description: its tower, tiling, projector and text model."""

    tower: TowerConfig | PatchTowerConfig
    tiling: Tiling
    # The config of the text model, as if it stood alone.
    text: StoredConfig
    # From a name in the text model's checkpoint, or a path under `vision.`, to the names that it may have in this one.
    stored_names: Callable[[str], list[str]]
    # Matches what the checkpoint holds as a matter of course, and the model does not read.
    ignored_tensors: str | None
    # Where the text model is among the modules of transformers' model, as PEFT needs to know.
    text_module: str = "model"
    # The side of the squares of patches that are joined into one feature.
    merge: int = 1
    # None if the projector is a single linear layer.
    projector_activation: str | None = "gelu"
    projector_bias: bool = True
    # Learned features that stand between those of the tiles. Each is stored under this many axes of size 1.
    separator_axes: tuple[int, ...] = ()
    # Whether they go through the projector, or are already in the decoder's terms.
    projects_separators: bool = False
    # Whether a square's patches are averaged and normalized, and not laid side by side.
    pools: bool = False


def nested_text_config(stored: StoredConfig, default_type: str = "llama") -> StoredConfig:
    if "text_config" not in stored and "hidden_size" in stored:
        raise ValueError(
            f"a {stored['model_type']} model with no text_config, as in LLaVA's original releases, is not supported; "
            "use a release for transformers, such as llava-hf's"
        )
    kind = stored.section("text_config").get("model_type", default_type)
    return stored.section("text_config", model_type=kind, **_TEXT_DEFAULTS.get(kind, {}))


def renamed(name: str, prefixes: dict[str, list[str]]) -> list[str]:
    """Returns the name's other spellings, by the first of these prefixes that it has."""
    prefix = next(prefix for prefix in prefixes if name.startswith(prefix))
    return [spelling + name.removeprefix(prefix) for spelling in prefixes[prefix]]
