"""A host's fingerprint: the versions, model files and settings that must be the same on every host."""

import dataclasses
import importlib.metadata
import json

import meshserve
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.manifest import checksum
from meshserve.serving.config.engine import EngineConfig

# Where a host keeps its files, how it finds the others, and what only the front end reads.
_OWN_SETTINGS = {
    *("model", "download_dir", "load_format", "load_timeout"),
    *("node_rank", "master_addr", "master_port", "startup_timeout", "step_timeout", "distributed_executor_backend"),
    *("tokenizer", "tokenizer_revision", "chat_template", "skip_tokenizer_init", "generation_config"),
    *("override_generation_config", "limit_mm_per_prompt", "allowed_media_domains"),
    *("reasoning_parser", "tool_call_parser", "structured_outputs_config", "kv_transfer_config"),
}
# Raised when hosts of one release number could no longer read each other's messages.
_PROTOCOL = "3"
_MODEL_FILES = "config.json", "preprocessor_config.json", "processor_config.json", "1_Pooling/config.json"


def fingerprint_of(config: EngineConfig, folder: ModelFolder | None) -> dict[str, str]:
    fingerprint = {"meshserve's version": meshserve.__version__, "the control protocol": _PROTOCOL}
    fingerprint |= {f"{package}'s version": importlib.metadata.version(package) for package in ("jax", "jaxlib")}
    for name in filter(folder.has, _MODEL_FILES) if folder else ():
        # As JSON, so that line ends and the order of keys do not count.
        assert folder
        fingerprint[f"the checksum of the model's {name}"] = checksum(
            json.dumps(folder.read_json(name), sort_keys=True).encode()
        )
    settings = dataclasses.asdict(config) | {"load_format is dummy": config.load_format == "dummy"}
    settings["KV pages are copied"] = config.copies_pages
    settings["language_model_only"] = not config.max_images
    if speculation := config.speculation:
        settings["speculative_config"] = dataclasses.asdict(speculation) | {"model": bool(speculation.model)}
    return fingerprint | {
        name: json.dumps(value, sort_keys=True) for name, value in settings.items() if name not in _OWN_SETTINGS
    }


def differences(theirs: dict[str, str], ours: dict[str, str]) -> str:
    """Describes the first few entries in which another host differs from rank 0. Empty if there are none."""
    names = [name for name in ours | theirs if theirs.get(name) != ours.get(name)]
    return "; ".join(f"{name} is {theirs.get(name)} there, but {ours.get(name)} on rank 0" for name in names[:4])
