import logging

import pytest

from meshserve import SamplingParams


def test_a_default_context_shrinks_to_the_cache_with_a_warning(open_llm, caplog):
    with caplog.at_level(logging.WARNING), open_llm(num_gpu_blocks_override=6) as llm:
        (result,) = llm.generate({"prompt_token_ids": [5] * 90}, SamplingParams(max_tokens=None, ignore_eos=True))
    assert "holds 96 tokens, fewer than the context of 256" in caplog.text
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (6, "length")


def test_the_cache_is_sized_in_bytes(open_llm):
    page_bytes = 2 * 2 * 3 * 16 * 8 * 4
    with open_llm(kv_cache_memory_bytes=20 * page_bytes + 1) as llm:
        assert llm._engine.info.num_pages == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_model_len": 200, "num_gpu_blocks_override": 6}, "holds 96 tokens.*lower max_model_len or raise num_gpu"),
        ({"max_model_len": 257}, "the model's context is 256 tokens"),
        ({"kv_cache_memory_bytes": 1}, "holds 0 tokens"),
    ],
)
def test_a_context_that_cannot_fit_is_refused(open_llm, arguments, message):
    with pytest.raises(ValueError, match=message):
        open_llm(**arguments)
