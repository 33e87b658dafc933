"""Real `meshserve` processes."""

import json
import os
import re
import subprocess
import sys
import threading
import urllib.error
import urllib.request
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

    def __init__(self, model, *flags, env=None, program=MESHSERVE):
        command = [*program, "serve", str(model), "--port", "0", "--grpc-port", "0", *FEW_BUCKETS, *map(str, flags)]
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
        return int(wait_for(lambda: re.search(r"engine process (\d+)", self.log))[1])

    def wait_for_exit(self):
        """The log closes only when the engine's process has gone too."""
        self._reader.join(60)
        assert not self._reader.is_alive()
        return self.process.wait(60)

    def __enter__(self):
        wait_for(lambda: "Listening:" in self.log or not self._reader.is_alive())
        assert "Listening:" in self.log
        self.url, self.address = re.search(r"HTTP on (\S+), gRPC on ([\d.]+:\d+)", self.log).groups()
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.wait_for_exit()
        self.process.stderr.close()


def fetch(url, body=None, context=None):
    """The status and the text, of a GET or of a POST of `body`."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=60, context=context) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def wait_until_idle(client):
    def is_idle():
        info = client.model_info()
        return info.used_pages == info.running_sequences == info.waiting_sequences == 0

    wait_for(is_idle, seconds=20)
