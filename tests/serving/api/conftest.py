import grpc
import openai
import pytest

from meshserve import Client
from tests.scripted_server import PROGRAM, write_scripted_model
from tests.servers import Server
from tests.surface.facts import SERVER_FLAGS


@pytest.fixture(scope="session")
def server(tiny_model):
    with (
        Server(tiny_model("llama3"), *SERVER_FLAGS, env={"JAX_LOG_COMPILES": "1"}) as server,
        Client(server.address) as client,
    ):
        client.wait_until_ready(120)
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as api:
        yield api


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted(scripted_model):
    """A server for `tests/scripted_server.py`'s model, with the API key "key"."""
    flags = "--served-model-name", "tiny", "--reasoning-parser", "qwen3", "--api-key", "key"
    with (
        Server(scripted_model, *flags, "--max-stored-response-bytes", 20_000, program=PROGRAM) as server,
        Client(server.address, api_key="key") as server.client,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as server.api,
    ):
        server.client.wait_until_ready(120)
        yield server
