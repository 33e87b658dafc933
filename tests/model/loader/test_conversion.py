"""`meshserve convert`, and loading what it writes."""

import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from meshserve import LLM
from meshserve.model.checkpoints import orbax_writer
from meshserve.serving.cli.conversion import convert
from meshserve.serving.cli.parser import parse
from meshserve.serving.config.engine import EngineConfig
from tests.fp8_models import fp8_tensors
from tests.loading import assert_same_bits, load, stored_tensors
from tests.servers import ROOT
from tests.tiny_models import CONFIGS, random_tensors

# Written by the first release of the format, from the fbgemm model. Never write it again.
VERSION_1 = Path(__file__).parents[2] / "references" / "version-1"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """In chunks small enough that a tiny tensor has several."""
    monkeypatch.setattr(orbax_writer, "_CHUNK_BYTES", 4096)

    def converted(source, *, overwrite=False, **arguments):
        convert(EngineConfig(model=source, **arguments), tmp_path / "converted", overwrite=overwrite)
        return tmp_path / "converted"

    return converted


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "stored")


def test_the_result_loads_without_its_source(folder, tiny_model, tmp_path):
    (folder / "preprocessor_config.json").write_text("{}")
    metadata = {file.name: file.read_bytes() for file in folder.glob("*.json")}
    result = tmp_path / "new" / "converted"
    arguments = parse(["convert", str(folder), str(result)])
    arguments.run(arguments)
    shutil.rmtree(folder)
    assert {name: (result / name).read_bytes() for name in metadata} == metadata
    assert [path.name for path in result.parent.iterdir()] == ["converted"]
    assert_same_bits(load(result), load(tiny_model("llama3")))


def test_weights_are_bit_identical_on_any_mesh_and_to_orbax_itself(converted, tiny_model):
    from orbax.checkpoint import v1 as ocp

    result = converted(source := tiny_model("llama3"))
    assert_same_bits(ocp.load(result / "weights"), random_tensors(CONFIGS["llama3"]))
    for devices in (1, 3, 4):
        assert_same_bits(load(result, devices), load(source, devices))


@pytest.mark.parametrize("name", ["fp8_by_tensor", "fp8_by_powers_of_two"])
def test_an_fp8_checkpoint_keeps_its_scales(converted, tiny_model, name):
    assert_same_bits(stored_tensors(converted(tiny_model(name))), fp8_tensors(name)[0])


def test_a_new_type_is_stored_and_recorded(converted, tiny_model):
    result = converted(tiny_model("llama3"), dtype="float16")
    expected = {name: tensor.astype(np.float16) for name, tensor in random_tensors(CONFIGS["llama3"]).items()}
    assert_same_bits(stored_tensors(result), expected)
    assert json.loads((result / "config.json").read_text())["dtype"] == "float16"


def test_a_prime_number_of_rows_is_not_cut_into_a_file_each(converted, tiny_model):
    assert len(list((converted(tiny_model("llama3")) / "weights" / "state" / UP).glob("[0-9]*"))) == 1


def test_a_type_too_narrow_is_refused(converted, folder, tmp_path):
    tensors = random_tensors(CONFIGS["llama3"])
    tensors[UP][3, 3] = 1e6
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(OSError, match=f"nothing was written .* {UP} has values too large for float16"):
        converted(folder, dtype="float16")
    assert list(tmp_path.iterdir()) == [folder]


def test_version_1_opens_whole(tiny_model):
    assert_same_bits(stored_tensors(VERSION_1), fp8_tensors("fbgemm")[0])
    assert_same_bits(load(VERSION_1, 2), load(tiny_model("fbgemm"), 2))


def test_version_1_is_what_is_still_written(converted, tiny_model):
    def format_of(folder):
        manifest = json.loads((folder / "meshserve.json").read_text())
        entries = {name: (entry.keys(), entry["shape"], entry["dtype"]) for name, entry in manifest["tensors"].items()}
        return manifest.keys(), manifest["format_version"], manifest["files"].keys(), entries

    assert format_of(converted(tiny_model("fbgemm"))) == format_of(VERSION_1)


def flip_a_bit(file, position):
    contents = bytearray(file.read_bytes())
    contents[position % len(contents)] ^= 1
    file.write_bytes(contents)


def test_a_flipped_bit_anywhere_is_named(stored):
    rng = np.random.default_rng(0)
    chunks = sorted((stored / "weights").glob("*/*/[0-9]*"))
    for chunk in rng.choice(chunks, 20, replace=False):
        flip_a_bit(chunk, position := rng.integers(10**6))
        with pytest.raises(ValueError, match=re.escape(f"{chunk.parent.name} is damaged: {chunk} does not match")):
            load(stored, 2)
        flip_a_bit(chunk, position)


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        (f"weights/state/{UP}/0.0", Path.unlink, f"{UP} is incomplete: .* is missing"),
        (f"weights/state/{UP}/0.0", lambda file: file.write_bytes(b"short"), f"{UP} is damaged: .* wrong size"),
        ("meshserve.json", lambda file: file.write_text(file.read_text().replace("bfloat16", "float16")), "damaged"),
        ("meshserve.json", lambda file: file.write_text('{"format_version": 2}'), "version 2.*upgrade meshserve"),
    ],
)
def test_a_faulty_copy_is_refused(stored, file, harm, message):
    harm(stored / file)
    with pytest.raises(ValueError, match=message):
        LLM(stored)


def test_an_edited_config_is_noticed_and_obeyed(stored, caplog):
    config = stored / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 100}))
    with caplog.at_level(logging.WARNING):
        assert load(stored).config.max_positions == 100
    assert f"{config} has been edited" in caplog.text


def test_nothing_is_overwritten_unasked(converted, tiny_model, tmp_path):
    (destination := tmp_path / "converted").mkdir()
    (destination / "thesis.txt").write_text("years of work")
    with pytest.raises(ValueError, match="exists and is not a converted checkpoint"):
        converted(tiny_model("llama3"), overwrite=True)
    (destination / "thesis.txt").unlink()
    destination.chmod(0o700)
    assert converted(tiny_model("llama3")).stat().st_mode & 0o777 == 0o700
    (destination / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"notes\.txt is no part of the checkpoint"):
        converted(tiny_model("llama2"), overwrite=True)
    (destination / "notes.txt").unlink()
    with pytest.raises(ValueError, match="already holds a checkpoint; name a new folder, or pass --overwrite"):
        converted(tiny_model("llama2"))
    with pytest.raises(ValueError, match="holds the source"):
        converted(destination, overwrite=True)
    assert_same_bits(stored_tensors(converted(tiny_model("llama2"), overwrite=True)), random_tensors(CONFIGS["llama2"]))


def test_the_script_gives_one_line_and_cleans_up_if_the_disk_takes_no_more(tiny_model, tmp_path):
    script = [sys.executable, ROOT / "scripts" / "convert_checkpoint.py", tiny_model("llama3"), "converted"]
    limited = ["bash", "-c", 'ulimit -f 20 && exec "$@"', "bash", *script]
    done = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.match("meshserve: error: nothing was written to .*File too large", done.stderr.splitlines()[-1])
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []
