"""Loads a folder's weights as the engine does, and runs them without an engine's many programs."""

import jax
import numpy as np

from meshserve.model.checkpoints.checkpoint import open_checkpoint
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.transfer import read_whole
from meshserve.model.layers.batch import PackedBatch
from meshserve.model.layers.weight import Placement
from meshserve.model.loader.architecture import read_architecture
from meshserve.model.loader.loading import load_weights
from meshserve.model.loader.sources import find_sources, untie_if_different
from meshserve.sharding.mesh import build_mesh


def load(path, devices=1, *, quantization=None, overrides=None, **options):
    folder = ModelFolder(str(path))
    folder.config.override(overrides or {})
    architecture = read_architecture(folder, quantization)
    with Readers() as readers:
        checkpoint = architecture.open_checkpoint(folder, "auto", readers)
        architecture = untie_if_different(architecture, checkpoint, readers)
        model = architecture.declare(Placement(build_mesh(devices), np.dtype("float32")), checkpoint)
        return load_weights(model, find_sources(model, architecture, checkpoint), readers, **options)


def logprob_errors(model, case):
    """How far the model is from a reference case, at each token of its prompt and output. It compiles one program."""
    token_ids = np.array(case["prompt"] + case["output"])
    positions = np.arange(len(token_ids))

    @jax.jit
    def logprobs(model):
        x, extras = model.embed(jax.numpy.asarray(token_ids))
        rotations = [rope.at(jax.numpy.asarray(positions), is_long=positions >= 0) for rope in model.config.ropes]
        for layer, route, extra in zip(model.own_layers, model.routes, extras, strict=True):
            x, _ = layer(x, rotations[route.rope], None, PackedBatch(positions, None), extra)
        return jax.nn.log_softmax(model.head(model.norm(x))[:, : model.config.vocab_size])

    got = np.asarray(logprobs(model))[positions[:-1], token_ids[1:]]
    return np.abs(got - (case["prompt_logprobs"] + case["logprobs"]))


def stored_tensors(path):
    with Readers() as readers:
        tensors = open_checkpoint(ModelFolder(str(path)), "auto", readers).tensors
        return {name: read_whole(tensor, readers) for name, tensor in tensors.items()}


def assert_same_bits(got, expected):
    def bits(tree):
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path): (x.dtype, x.shape, np.asarray(x).tobytes()) for path, x in leaves}

    got = bits(got)
    expected = bits(expected)
    assert got.keys() == expected.keys()
    assert [name for name in expected if got[name] != expected[name]] == []
