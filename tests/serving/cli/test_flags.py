"""Command lines as people wrote them for vLLM."""

import re
import shlex

import pytest

from meshserve.serving.cli.commands.serve import read_configs
from meshserve.serving.cli.parser import parse
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.config.options import flag
from meshserve.serving.config.vllm_arguments import IGNORED, UNSUPPORTED
from tests.servers import ROOT


def configs(line):
    return read_configs(parse(["serve", *shlex.split(line)]))


def test_a_typical_line_starts_with_one_notice(caplog):
    engine, server = configs(
        "--trust-remote-code --model a/b_c --served-model-name one two -tp 2 -pp 1 --max_model_len=32K --dtype half "
        "--gpu-memory-utilization 0.95 --enable-auto-tool-choice --tool-call-parser llama3_json --kv-cache-dtype auto "
        "--no-enable-prefix-caching --attention-backend FLASH_ATTN --api-key k --generation-config vllm -O3 "
        """--limit-mm-per-prompt '{"image": 0}' --override-generation-config '{"temperature": 0.5}'"""
    )
    assert (engine.model, engine.tensor_parallel_size, engine.max_model_len) == ("a/b_c", 2, 32768)
    assert (engine.dtype, engine.enable_prefix_caching, engine.attention_backend) == ("float16", False, "auto")
    assert engine.override_generation_config == {"temperature": 0.5}
    assert (server.served_model_name, server.api_key) == (["one", "two"], ("k",))
    (notice,) = caplog.messages
    assert notice.endswith("--trust-remote-code, --enable-auto-tool-choice, --optimization-level")


def test_automatic_lengths_and_dotted_flags():
    assert configs("a/b --max-model-len auto --compilation_config.level 0")[0] == EngineConfig(model="a/b")
    engine, _ = configs("a/b --hf-overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4")
    assert engine.hf_overrides == {"rope_scaling": {"rope_type": "yarn", "factor": 4}}


@pytest.mark.parametrize("spelling", [".image 2", " image=2,video=0", """ '{"image": {"count": 2}}'"""])
def test_each_spelling_of_the_limit_on_images(spelling):
    assert configs(f"a/b --limit-mm-per-prompt{spelling}")[0].max_images == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-modules a=b", "--lora-modules needs --enable-lora"),
        ("--enable-lora --lora-modules a", "each of --lora-modules must be NAME=PATH, not 'a'"),
        ("--cpu-offload-gb 4", "--cpu-offload-gb .* is not supported"),
        ("-q bitsandbytes", "quantization must be one of"),
        ("--api-key ''", "the API key is empty"),
        ("--api-key a ' '", "the API key is empty"),
        ("--ssl-certfile ''", "--ssl-certfile is empty"),
        ("--host ''", "--host is empty"),
        ("--config a.yaml --config=b.yaml", "--config takes one file"),
        ("--ssl-keyfile key.pem", "TLS needs --ssl-certfile"),
        ("""--allowed-origins '"*"'""", "allowed_origins must be a list"),
    ],
)
def test_what_cannot_be_ignored_is_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        configs(f"a/b {flags}")


def test_keys_from_the_environment(monkeypatch):
    monkeypatch.setenv("MESHSERVE_API_KEY", "")
    with pytest.raises(ValueError, match=r"the API key is empty in \$MESHSERVE_API_KEY"):
        configs("a/b")
    assert configs("a/b --api-key given")[1].api_key == ("given",)
    monkeypatch.setenv("VLLM_API_KEY", "\ufeffsecond\r\n")
    assert configs("a/b")[1].api_key == ("second",)


def test_a_misspelt_flag_does_not_show_its_value(capsys):
    with pytest.raises(SystemExit):
        configs("a/b --apikey hunter2 --api-kye=hunter2")
    error = capsys.readouterr().err
    assert "unrecognized arguments: --apikey --api-kye" in error
    assert "hunter2" not in error


def test_values_that_only_tune_vllm_start():
    engine, server = configs(
        "a/b --block-size 256 --num-gpu-blocks-override 10 --kv-cache-dtype bfloat16 "
        "--attention-config.backend FLASHINFER "
        "--convert none --logprobs-mode raw_logprobs --enable-force-include-usage --load-format mistral -cc.level=3 "
        "--structured-outputs-config.reasoning_parser=qwen3 --spec-method ngram --spec-tokens 3 "
        "--no-enable-prompt-embeds"
    )
    assert (engine.block_size, engine.num_gpu_blocks_override, engine.fp8_cache) == (64, 40, False)
    assert (engine.load_format, engine.reasoning_parser, engine.speculation.num_speculative_tokens) == (
        "auto",
        "qwen3",
        3,
    )
    assert server.enable_force_include_usage


def test_every_problem_is_reported_at_once(capsys):
    with pytest.raises(SystemExit):
        configs("a/b --nope --uds s --logprobs-mode raw_logits --dtype int4 --reasoning-parser other --headless")
    error = capsys.readouterr().err
    for text in (
        "arguments: --nope",
        "put a proxy",
        "--logprobs-mode",
        "dtype must",
        "reasoning_parser must",
        "--node-rank",
    ):
        assert text in error[error.index("error:") :]


def test_vllms_variables_are_honoured_or_get_a_notice(monkeypatch, caplog):
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "0", "VLLM_MAX_TOKENIZE_TOKENS": "9", "VLLM_USE_V1": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    _, server = configs("a/b --enable-log-requests --disable-log-requests")
    assert (server.max_stored_response_bytes, server.max_tokenize_tokens, server.enable_log_requests) == (0, 9, False)
    assert caplog.messages == ["Ignoring vLLM variables that have no effect in meshserve: VLLM_USE_V1"]


def test_the_docs_list_every_flag_that_is_ignored_or_refused():
    listed = set(re.findall(r"--[\w-]+", (ROOT / "docs" / "from-vllm.md").read_text()))
    assert sorted(set(map(flag, (*IGNORED, *UNSUPPORTED))) - listed) == []


def test_none_and_a_bare_hf_token_mean_the_default():
    assert configs("a/b --quantization None --hf-token")[0] == EngineConfig(model="a/b")
