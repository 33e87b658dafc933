"""The work of `meshserve convert`: it checks the source and the destination, then writes the checkpoint."""

import ctypes
import logging
import os
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.staging import check_destination, staged
from meshserve.model.loader.architecture import read_architecture
from meshserve.model.loader.conversion import Conversion
from meshserve.model.loader.sources import untie_if_different
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.inputs.tokenizer_files import VOCABULARY_FILES
from meshserve.serving.util.console import transfer_meter

logger = logging.getLogger(__name__)

_M_MMAP_THRESHOLD = -3


def convert(config: EngineConfig, destination: Path, *, overwrite: bool, quantize: str | None = None) -> None:
    """Writes the model as an orbax checkpoint. `destination` appears only once it is complete."""
    _configure_process()
    source = Path(config.model).expanduser().resolve()
    destination = destination.resolve()
    if source.exists() and source.is_relative_to(destination):
        raise ValueError(f"{destination} holds the source; name a new folder")
    check_destination(destination, overwrite=overwrite)
    folder = config.open_folder()
    architecture = read_architecture(folder)

    with Readers(config.load_timeout, transfer_meter) as readers:
        dtype = None if config.dtype == "auto" else jnp.dtype(config.dtype)
        checkpoint = architecture.open_checkpoint(folder, "auto", readers)
        architecture = untie_if_different(architecture, checkpoint, readers)
        conversion = Conversion(folder, architecture, checkpoint, dtype, quantize or config.quantization)
        if not any(map(folder.has, VOCABULARY_FILES)):
            logger.warning("%s has no tokenizer, so the result will need --tokenizer.", config.model)
        with staged(destination, overwrite=overwrite) as staging_folder:
            needed = conversion.bytes_to_write
            free = shutil.disk_usage(staging_folder).free
            if needed > free:
                raise OSError(f"{destination} needs {needed / 1e9:.3g} GB, and its disk has {free / 1e9:.3g} GB free")
            try:
                conversion.write(staging_folder, readers)
            except (OSError, ValueError) as error:
                raise OSError(f"nothing was written to {destination}: {_cause(error)}") from None
    logger.info(
        "Wrote %s (%.3g GB). It loads on a mesh of any size, without %s.", destination, needed / 1e9, config.model
    )


def _configure_process() -> None:
    # A server may be using the GPUs.
    jax.config.update("jax_platforms", "cpu")
    sys.unraisablehook = _skip_late_writes
    # Or glibc would keep the freed chunks of each of TensorStore's threads, and memory would creep up with the model.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def _skip_late_writes(unraisable: "sys.UnraisableHookArgs") -> None:
    """Hides the traceback that TensorStore prints for each write still under way after one has failed."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _cause(error: Exception) -> str:
    # TensorStore wraps the system's error in a paragraph about its own files.
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(code[1])) if code else str(error)
