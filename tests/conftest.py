import functools
import gc
import os
import shutil
from pathlib import Path

import pytest

from meshserve.serving.transport.channel import unused_port
from tests.fp8_models import LAYOUTS, write_fp8_model
from tests.quantized_models import QUANTIZED_MODELS, write_quantized_model
from tests.tiny_models import write_model
from tests.tiny_pooling import POOLING_MODELS, write_pooling_model
from tests.tiny_recent import RECENT_FAMILIES, write_recent_model
from tests.tiny_vision import VISION_FAMILIES, write_vision_model

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Tiny models take far longer to compile than to run, and a third of that is LLVM's. XLA's own passes are unchanged.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
# The two workers have a core each.
os.environ["MESHSERVE_CPU_THREADS"] = "1"
# Tracing makes millions of objects, and little garbage.
gc.set_threshold(100_000)
_IN_CHECKOUT = Path(__file__).parents[1] / ".pytest_cache"
os.environ["MESHSERVE_SELF_CHECK_CACHE"] = str(_IN_CHECKOUT / "self-check")
# Shared by the workers and the servers that tests start, and kept apart from the user's. It outlives a fresh checkout.
_CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_CACHES / "meshserve" / "test-xla"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that share an engine, a server or a compiled program on one worker, so that it is made once."""
    for item in items:
        fixtures = [definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values()]
        # A module's own fixture comes first, since it may be built on `llm`.
        groups = [f"{item.path.stem}.{fixture.argname}" for fixture in fixtures if fixture.scope == "module"]
        groups += [name for name in ("server", "scripted", "llm") if name in item.fixturenames]
        if groups:
            item.add_marker(pytest.mark.xdist_group(groups[0]))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """From a name in `tiny_*.py` or `*_models.py` to its folder, which tests must not change."""

    @functools.cache
    def tiny_model(name):
        writers = dict.fromkeys(LAYOUTS, write_fp8_model) | dict.fromkeys(VISION_FAMILIES, write_vision_model)
        writers |= dict.fromkeys(RECENT_FAMILIES, write_recent_model) | dict.fromkeys(
            POOLING_MODELS, write_pooling_model
        )
        writers |= dict.fromkeys(QUANTIZED_MODELS, write_quantized_model)
        return writers.get(name, write_model)(name, tmp_path_factory.mktemp(name))

    return tiny_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    """A model that the test may change."""
    return shutil.copytree(tiny_model("llama3"), tmp_path / "model")


@pytest.fixture
def free_port():
    return unused_port()


@pytest.fixture(scope="session")
def open_llm(tiny_model):
    """Few buckets, and steps small enough that most prompts are cut into chunks."""
    from meshserve import LLM

    def open_llm(name="llama3", **arguments):
        folder = tiny_model(name) if isinstance(name, str) else name
        return LLM(folder, **{"max_num_seqs": 4, "max_num_batched_tokens": 32, **arguments})

    return open_llm


@pytest.fixture(scope="session")
def llm(open_llm):
    with open_llm() as shared:
        yield shared


@pytest.fixture
def count_compiles():
    """Gives how many programs this process has compiled, or read from the compilation cache."""
    from meshserve.serving.util.progress import Progress

    return lambda: Progress.programs_compiled
