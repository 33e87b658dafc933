import os

import numpy as np
from jax._src.compilation_cache import compress_executable

from meshserve.serving.engine.worker.compilation_cache import tidy


def test_entries_that_were_cut_short_go_and_then_the_oldest(tmp_path):
    whole = compress_executable(np.random.RandomState(0).bytes(1000))
    entries = {"old": whole, "empty": b"", "cut": whole[:500], "newer": whole, "newest": whole}
    for age, (name, data) in enumerate(entries.items()):
        (tmp_path / f"{name}-cache").write_bytes(data)
        os.utime(tmp_path / f"{name}-cache", (1000 + age, 1000 + age))
    (tmp_path / "notes").write_bytes(b"")
    tidy(tmp_path, 2 * len(whole))
    assert {file.name for file in tmp_path.iterdir()} == {"newer-cache", "newest-cache", "notes", "meshserve-checked"}
