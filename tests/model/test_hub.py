"""Models by name, from a hub of the test's own."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.loading import assert_same_bits, stored_tensors
from tests.servers import run_meshserve
from tests.tiny_models import CONFIGS, random_tensors
from tests.torch_saving import torch_save

COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture
def hub(folder, tmp_path):
    """Serves `folder` as any model. Gives a way to run `meshserve` against it, and the requests that have come."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.command, self.path))
            files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
            if "/resolve/" in self.path:
                body = files.get(self.path.split("/", 5)[5])
            elif "/tree/" in self.path:
                body = json.dumps(
                    [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
                ).encode()
            else:
                body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
            self.send_response(404 if body is None else 200)
            self.send_header(
                *(("X-Error-Code", "EntryNotFound") if body is None else ("ETag", hashlib.sha1(body).hexdigest()))
            )
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", len(body or b""))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        yield lambda *arguments, **more: run_meshserve(*arguments, env=os.environ | settings | more), requests
        server.shutdown()


def downloaded(requests):
    return {path.split("/", 5)[5] for method, path in requests if method == "GET" and "/resolve/" in path}


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_only_the_needed_files_are_fetched(hub, folder, tmp_path, weights):
    meshserve, requests = hub
    tensors, described = random_tensors(CONFIGS["llama3"]), {file.name for file in folder.glob("*.json")}
    torch_save(tensors, folder / "pytorch_model.bin")
    if weights == "pytorch_model.bin":
        (folder / "model.safetensors").unlink()
    (folder / "original").mkdir()
    for stray in ("consolidated.safetensors", "original/consolidated.00.pth", "original/tokenizer.model", "code.py"):
        (folder / stray).write_text("not for us")

    done = meshserve("convert", "a/b", tmp_path / "converted")
    assert "Downloading weights: 100%" in done.stderr
    assert downloaded(requests) == described | {weights}
    assert_same_bits(stored_tensors(tmp_path / "converted"), tensors)


def test_a_cache_that_lacks_an_optional_file_loads_offline(hub, folder, tmp_path):
    meshserve, requests = hub
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "gone.bin"}}))
    meshserve("convert", "a/b", tmp_path / "online")
    next(tmp_path.glob("cache/**/snapshots/*/pytorch_model.bin.index.json")).unlink()
    requests.clear()
    assert meshserve("convert", "a/b", tmp_path / "offline", HF_HUB_OFFLINE="1").returncode == 0
    assert requests == []


def test_a_plan_fetches_only_the_config_and_a_folder_nothing(hub, folder):
    meshserve, requests = hub
    assert meshserve("plan", folder, "--device", "l4").returncode == 0
    assert requests == []
    assert meshserve("plan", "a/b", "--device", "l4").returncode == 0
    assert downloaded(requests) == {"config.json"}
