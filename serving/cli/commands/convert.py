"""`meshserve convert` writes a model as an orbax checkpoint."""

import argparse
from pathlib import Path

from meshserve.serving.cli.flags import MODEL_HELP, add_options, fields_of
from meshserve.serving.config.engine import EngineConfig

DESCRIPTION = "Write a checkpoint with checksums, which loads on a mesh of any size."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="SRC", help=MODEL_HELP)
    parser.add_argument("destination", metavar="DST", help="the folder to make")
    parser.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto", help="default: as stored"
    )
    parser.add_argument(
        "--quantize", dest="quantization", choices=["fp8", "int4"], help="store linear layers in 8 or 4 bits"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a converted checkpoint at DST")
    add_options(parser, EngineConfig, {"revision", "download_dir", "load_timeout"})


def run(arguments: argparse.Namespace) -> None:
    from meshserve.serving.cli.conversion import convert

    # Not the engine's setting of that name, which has no int4.
    quantize = vars(arguments).pop("quantization")
    config = EngineConfig(**fields_of(EngineConfig, arguments))
    convert(config, Path(arguments.destination).expanduser(), overwrite=arguments.overwrite, quantize=quantize)
