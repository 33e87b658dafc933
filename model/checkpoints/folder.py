"""A model's files, in a local folder or fetched from the hub as they are needed."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from meshserve.model.checkpoints.hub import HubModel
from meshserve.model.checkpoints.manifest import MANIFEST, Manifest, checksum
from meshserve.model.checkpoints.readers import DEFAULT_TIMEOUT, Readers
from meshserve.model.checkpoints.text_files import read_json_object, read_text

logger = logging.getLogger(__name__)

# sentence-transformers' list of what follows the transformer, and the files that only such a model has.
MODULES = "modules.json"
_MODULE_SETTINGS = ["sentence_bert_config.json", "config_sentence_transformers.json"]
_QUANTIZATION_CONFIGS = ["hf_quant_config.json", "quantize_config.json"]
_CONFIGS = ["config.json", *_QUANTIZATION_CONFIGS, "preprocessor_config.json", "processor_config.json", MODULES]
_NAMED = [
    *_CONFIGS,
    "generation_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
]
_TEMPLATES = "additional_chat_templates"
# A hub cannot be asked for these by name.
_PATTERNS = [f"{_TEMPLATES}/*.jinja", "chat_template.*", "*processor_config.json", "tokenizer*"]
# The config, tokenizer and processor files.
METADATA_FILES = [*_NAMED, *_PATTERNS, *_MODULE_SETTINGS, "[0-9]*_*/config.json"]
_INDEXES = [MANIFEST, "model.safetensors.index.json", "pytorch_model.bin.index.json"]


class StoredConfig(dict[str, Any]):
    """The contents of config.json, with getters that check their values."""

    def get(self, key: str, default: Any = None) -> Any:
        """As dict.get, but "true" and "false" in quotes become booleans."""
        value = super().get(key, default)
        return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a positive integer. A null or a missing key takes the default."""
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise KeyError(key)
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} must be a positive integer, not {value!r}")
        return value

    def optional_size(self, key: str, default: int | None = None) -> int | None:
        """Returns a positive integer, or None for a null. Only a missing key takes the default."""
        return None if self.get(key, default) is None else self.size(key, default)

    def require(self, key: str, *supported: Any) -> None:
        """Refuses a setting that would change the model's mathematics in a way that is not implemented."""
        if (value := self.get(key)) is not None and value not in supported:
            only = f", only {' or '.join(map(json.dumps, supported))}" if supported else ""
            raise ValueError(f"{key} of {json.dumps(value)} is not supported{only}")

    def section(self, key: str, **defaults: Any) -> "StoredConfig":
        if not isinstance(nested := self.get(key) or {}, dict):
            raise ValueError(f"{key} must be an object, not {nested!r}")
        return StoredConfig(defaults | nested)

    def override(self, changes: Mapping[str, Any]) -> None:
        """Applies `hf_overrides`. Nested objects are merged, but a rope that names its type replaces the old."""
        for key, value in changes.items():
            if isinstance(value, Mapping) and isinstance(self.get(key), dict):
                if key == "rope_scaling" and value.keys() & {"type", "rope_type"}:
                    self[key] = {}
                self[key] = self.section(key)
                self[key].override(value)
            else:
                self[key] = value


class ModelFolder:
    """A model's files, in a local folder or on the hub.

    Opening one reads the config, tokenizer and processor files, and no weights. A local folder never touches the
    network.
    """

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        download_dir: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        *,
        config_only: bool = False,
    ) -> None:
        self.path = Path(model).expanduser()
        self._hub: HubModel | None = None
        # The user's `runner`, `convert` and `pooler_config`, which go before what the files say.
        self.pooling_choices = StoredConfig()
        # Whether the user leaves out its image encoder.
        self.language_model_only = False
        # Read once under a deadline, so that dead storage is named here and not met inside a library.
        with Readers(timeout) as readers:
            readers.map(lambda _: self._locate(model, revision, download_dir), [self.path])
            if self._hub and config_only:
                self._hub.fetch_optional(_CONFIGS, readers)
            elif self._hub:
                self._fetch_metadata_files(self._hub, readers)
            (module_files,) = readers.map(lambda _: self._module_files(), [self.path / MODULES])
            if self._hub and module_files:
                self._hub.fetch_optional(module_files, readers)
            patterns = [*(_CONFIGS if config_only else [*METADATA_FILES, *_INDEXES]), *module_files]
            (found,) = readers.map(lambda _: self._matching(patterns), [self.path])
            sums = dict(zip(found, readers.map(lambda file: checksum(file.read_bytes()), found), strict=True))
        names = {file.relative_to(self.path).as_posix(): digest for file, digest in sums.items()}
        # The config, tokenizer and processor files, each with its checksum.
        self.metadata_files = {name: digest for name, digest in names.items() if name not in _INDEXES}
        self.manifest = self._read_manifest() if MANIFEST in names else None
        for name, expected in self.manifest.files.items() if self.manifest else ():
            if self.metadata_files.get(name) != expected:
                logger.warning("%s has been edited, damaged or removed since it was converted.", self.path / name)

    def _locate(self, model: str, revision: str | None, download_dir: str | None) -> None:
        is_gguf = re.search(r"(\.gguf|-gguf(:\w+)?)$", model, re.IGNORECASE) or any(self.path.glob("*.gguf"))
        if is_gguf and not self.has("config.json"):
            raise ValueError(f"{model} is in GGUF, which is not supported; use the model's safetensors release")
        if self.path.is_file():
            raise ValueError(f"{model} is a file; give the folder that holds the model")
        if not self.path.is_dir():
            self._hub = HubModel(model, revision, download_dir)
            self.path = self._hub.snapshot

    def _fetch_metadata_files(self, hub: HubModel, readers: Readers) -> None:
        hub.fetch_optional([*_NAMED, *_INDEXES], readers)
        if self.has(MANIFEST):
            listed = list(self._read_manifest().files)
        else:
            (listed,) = readers.map(lambda _: hub.list_folder(_TEMPLATES), [self.path / _TEMPLATES])
        # Anchored at the root, so that no name leads out of the folder.
        hub.fetch_optional([n for n in listed if any(Path("/", n).match(f"/{p}") for p in _PATTERNS)], readers)

    def _module_files(self) -> list[str]:
        configs = [f"{path}/config.json" for _, path in self.modules if path]
        return [*configs, *_MODULE_SETTINGS, "tokenizer_config.json"] if self.modules else []

    def _read_manifest(self) -> Manifest:
        return Manifest.parse(self.read_json(MANIFEST), self.path / MANIFEST)

    def _matching(self, patterns: Sequence[str]) -> list[Path]:
        return sorted({file for pattern in patterns for file in self.path.glob(pattern) if file.is_file()})

    def fetch(self, names: Sequence[str], readers: Readers) -> None:
        if self._hub:
            self._hub.fetch(names, readers)

    def missing_files(self, names: Sequence[str], readers: Readers) -> list[str]:
        """Returns the names that are not here and cannot be fetched."""
        return self._hub.missing_files(names, readers) if self._hub else [name for name in names if not self.has(name)]

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        if not self.has(name):
            raise ValueError(f"{self.path / name} is missing")
        return read_json_object(self.path / name)

    @cached_property
    def config(self) -> StoredConfig:
        return StoredConfig(self.read_json("config.json"))

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each of sentence-transformers' modules, in order."""
        with self.config_error_context(MODULES):
            listed = json.loads(read_text(self.path / MODULES)) if self.has(MODULES) else []
            modules = [(str(module["type"]), str(module["path"])) for module in listed]
            for path in (path for _, path in modules if not re.fullmatch(r"[\w-]*", path)):
                raise ValueError(f"{path!r} is not the name of a folder beside it")
            return modules

    @contextlib.contextmanager
    def config_error_context(self, name: str = "config.json") -> Iterator[None]:
        """Turns an error in interpreting a config into a ValueError that names its file."""
        try:
            yield
        except KeyError as error:
            raise ValueError(f"{self.path / name}: {error} is missing; fetch the file again") from None
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            if str(self.path) in str(error):
                raise
            raise ValueError(f"{self.path / name}: {error}") from None

    @cached_property
    def processor_config(self) -> StoredConfig:
        """The image processor's settings, from processor_config.json or the older preprocessor_config.json."""
        old, new = (
            StoredConfig(self.read_json(name) if self.has(name) else {})
            for name in ("preprocessor_config.json", "processor_config.json")
        )
        return new.section("image_processor") or old

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json") if self.has("generation_config.json") else {}
