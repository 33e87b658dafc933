"""Real `meshserve` processes."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

from tests.waiting import wait_for

ROOT = Path(__file__).parents[1]
MESHSERVE = [sys.executable, "-m", "meshserve.serving.cli"]
FEW_BUCKETS = ["--max-num-seqs", "2", "--max-num-batched-tokens", "32"]


def run_meshserve(*arguments, prelude="pass", **options):
    command = [sys.executable, "-c", f"{prelude}; from meshserve.serving.cli import main; main()"]
    return subprocess.run([*command, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, **options)


class Server:
    """Listens on a free loopback port. Entering waits until it is bound, which is before the model has loaded."""

    def __init__(self, model, *flags, env=None):
        command = [*MESHSERVE, "serve", str(model), "--grpc-port", "0", *FEW_BUCKETS, *flags]
        self.process = subprocess.Popen(
            command, cwd=ROOT, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})
        )
        self._lines = []
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self):
        for line in self.process.stderr:
            self._lines.append(line)

    @property
    def log(self):
        return "".join(self._lines)

    @property
    def engine_pid(self):
        return int(re.search(r"engine process (\d+)", self.log)[1])

    def wait_for_exit(self):
        """The log closes only when the engine's process has gone too."""
        self._reader.join(60)
        assert not self._reader.is_alive()
        return self.process.wait(60)

    def __enter__(self):
        wait_for(lambda: "Listening on" in self.log or not self._reader.is_alive())
        assert "Listening on" in self.log
        self.address = re.search(r"Listening on ([\d.]+:\d+)", self.log)[1]
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.wait_for_exit()
        self.process.stderr.close()
