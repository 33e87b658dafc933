"""Images through the Python API."""

import numpy as np
import pytest

from meshserve import SamplingParams
from meshserve.serving.frontend.inputs.chat import ChatOptions
from tests.pictures import as_file, data_url, image_chat, picture
from tests.references.compare import assert_matches, prompt_of, reference_cases, run_cases
from tests.tiny_models import BOS
from tests.tiny_vision import IMAGE_TOKEN

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
WIDE = picture(90, 40)
TALL = picture(40, 90)


@pytest.fixture(scope="module")
def llava(open_llm):
    with open_llm("llava_next", max_num_seqs=2, limit_mm_per_prompt={"image": 9}) as llm:
        yield llm


def with_images(text, images):
    return {"prompt": text, "multi_modal_data": {"image": images}}


def logprob(result):
    return result.outputs[0].cumulative_logprob


def test_every_way_to_give_an_image_is_the_same(llava):
    text = "user: <image>\nWhat is it?<eot>assistant:"
    url = data_url(as_file(WIDE))
    token_ids = llava.get_tokenizer().encode(text)
    images = WIDE, [WIDE], np.asarray(WIDE), np.asarray(WIDE)[None], as_file(WIDE)
    results = llava.generate(
        [{"prompt_token_ids": token_ids, "multi_modal_data": {"image": i}} for i in images], GREEDY
    )
    parts = {"type": "image_pil", "image_pil": WIDE}, {"type": "image", "image": WIDE}, {"image_url": url}
    chats = [[{"role": "user", "content": [part, "What is it?"]}] for part in parts]
    results += llava.chat([image_chat(url), *chats], GREEDY)
    assert list(map(logprob, results)) == [pytest.approx(logprob(results[0]), abs=1e-4)] * 9


def test_plain_text_reaches_a_template_that_takes_only_parts(llava):
    (result,) = llava.chat([{"role": "user", "content": "Is <image> an SVG tag?"}], GREEDY)
    assert result.prompt == "user: Is <image> an SVG tag?<eot>assistant:"
    assert result.prompt_token_ids[0] == BOS != result.prompt_token_ids[1]


def test_the_prefix_cache_tells_images_of_one_size_apart(llava):
    changed = picture(91, 41)
    changed.putpixel((45, 20), (0, 0, 0))
    prompts = [
        with_images("Twenty tokens of text: <image>", image) for image in (picture(91, 41), changed, picture(91, 41))
    ]
    first, other, same = (llava.generate(prompt, GREEDY)[0] for prompt in prompts)
    assert first.prompt_token_ids == other.prompt_token_ids
    assert other.num_cached_tokens == first.prompt_token_ids.index(IMAGE_TOKEN) // 16 * 16 == 16
    assert same.num_cached_tokens == (len(first.prompt_token_ids) - 1) // 16 * 16
    assert logprob(same) == pytest.approx(logprob(first), abs=1e-4) != logprob(other)


def test_images_and_text_share_batches_and_survive_preemption(open_llm):
    cases = reference_cases("idefics3")
    text_params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    with open_llm("idefics3", max_num_seqs=2, num_gpu_blocks_override=11, enable_prefix_caching=False) as llm:
        (alone,) = llm.generate("Hello", text_params)
        params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
        text, *pictured = llm.generate(["Hello", prompt_of(cases[0]), prompt_of(cases[0])], params)
        assert llm._client.load.preemptions > 0
        assert text.outputs[0].token_ids == alone.outputs[0].token_ids
        assert pictured[0].outputs[0].token_ids == pictured[1].outputs[0].token_ids
        assert pictured[1].outputs[0].token_ids[:6] == cases[0]["output"]
        assert_matches(run_cases(llm, cases[:1]), cases[:1])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("<image>", r"1 placeholder\(s\) for 0 image\(s\)"),
        (with_images("Hello", WIDE), r"0 placeholder\(s\) for 1 image\(s\); mark each image's place with <image>"),
        (with_images("<image><image>", WIDE), r"2 placeholder\(s\) for 1 image"),
        (with_images("<image><image>", [WIDE, b"GIF89a"]), "image 2: it is damaged"),
        (with_images("<image>" * 10, [WIDE] * 10), "10 images, but limit_mm_per_prompt allows 9"),
        (with_images("<image>" * 9, [picture(64, 64)] * 9), "max_model_len of 512 tokens before image 7"),
        ({"prompt": "a", "multi_modal_data": {"video": 1}}, "multi_modal_data must be"),
        ({"prompt": "a", "mm_processor_kwargs": {}}, "an argument of the engine"),
    ],
)
def test_a_bad_prompt_is_named(llava, prompt, message):
    with pytest.raises(ValueError, match=message):
        llava.generate(prompt)


def test_a_text_model_takes_no_images(llm):
    with pytest.raises(ValueError, match="this model takes no images"):
        llm.generate(with_images("Hello", WIDE))
    with pytest.raises(ValueError, match="this model takes no images"):
        llm.chat(image_chat(data_url(as_file(WIDE))))


def test_phi3_visions_numbered_placeholders(open_llm):
    with open_llm("phi3_vision", max_num_seqs=2) as llm:
        builder = llm._builder
        urls = [data_url(as_file(image)) for image in (WIDE, TALL)]
        assert llm.get_tokenizer().convert_tokens_to_ids("<|end|>") in builder.eos_token_ids
        assert builder.chat(image_chat(*urls, text="Hi"), ChatOptions()).text.startswith(
            "<s>user: <|image_1|>\n<|image_2|>\nHi"
        )
        assert builder.chat(image_chat(*urls, text="Hi <|image_1|>"), ChatOptions()).text.startswith(
            "<s>user: <|image_2|>\nHi <|image_1|>"
        )
        assert builder.chat(image_chat(*urls), ChatOptions()).token_ids.count(BOS) == 1 + len(urls)
        prompts = (
            with_images("<|image_2|>a<|image_1|>", [WIDE, TALL]),
            with_images("<|image_1|>a<|image_2|>", [TALL, WIDE]),
        )
        swapped, in_order = ([image.digest for image in builder.prompt(prompt).images] for prompt in prompts)
        assert swapped == in_order
        with pytest.raises(ValueError, match="without gaps"):
            llm.generate(with_images("<|image_1|><|image_3|>", [WIDE, TALL]))
