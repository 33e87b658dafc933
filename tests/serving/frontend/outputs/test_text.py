"""Text from token ids, checked against decoding them all at once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshserve import SamplingParams
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.outputs.completion import Completion, join
from meshserve.serving.frontend.parsers.reply_format import ReplyFormat
from meshserve.serving.protocol.engine_messages import TokenRequest, TokenUpdate
from tests.tiny_models import EOS, VOCAB_SIZE

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
ALPHABET = "ab é漢🙂"


@pytest.fixture(scope="module", params=["llama2", "llama3"])
def tokenizer(request, tiny_model):
    return Tokenizer(ModelFolder(str(tiny_model(request.param))))


def complete(tokenizer, prompt, token_ids, last_reason="length", reply=None, **options):
    request = TokenRequest(0, prompt, SamplingParams(**options), 0, len(token_ids), frozenset([EOS]))
    completion = Completion(0, request, tokenizer, reply)
    pieces = []
    for number, token in enumerate(token_ids, start=1):
        pieces.append(
            completion.add(TokenUpdate(0, token, last_reason if number == len(token_ids) else None, None, 0, None))
        )
        if pieces[-1].finished():
            break
    return pieces


def continuation(tokenizer, prompt_text, text):
    prompt = tokenizer.backend.encode(prompt_text).ids
    return prompt, tokenizer.backend.encode(prompt_text + text).ids[len(prompt) :]


@quick
@given(
    text=st.text(ALPHABET, min_size=1, max_size=20),
    stops=st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3),
    keep=st.booleans(),
    prompt_text=st.sampled_from(["go", "漢", "a 🙂"]),
)
def test_pieces_join_to_the_text_up_to_its_first_stop(tokenizer, text, stops, keep, prompt_text):
    pieces = complete(
        tokenizer, *continuation(tokenizer, prompt_text, text), stop=stops, include_stop_str_in_output=keep
    )
    output = join(pieces)
    if found := [(text.index(stop) + len(stop), text.index(stop), stop) for stop in stops if stop in text]:
        end, start, stop = min(found)
        assert (output.text, output.finish_reason, output.stop_reason) == (text[: end if keep else start], "stop", stop)
    else:
        assert (output.text, output.finish_reason) == (text, "length")


@quick
@given(
    prompt=st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=5),
    noise=st.lists(st.integers(0, VOCAB_SIZE + 5), max_size=12),
)
def test_text_recovers_after_invalid_bytes(tokenizer, prompt, noise):
    _, clean = continuation(tokenizer, "a", " a bad cat")
    assert join(complete(tokenizer, prompt, noise + clean)).text.endswith("a bad cat")


def test_a_character_cut_short_by_the_limit_is_shown_as_broken(tokenizer):
    prompt, token_ids = continuation(tokenizer, "a", " b漢")
    assert join(complete(tokenizer, prompt, token_ids[:-2])).text == " b\N{REPLACEMENT CHARACTER}"


def test_a_prompt_that_ends_in_a_broken_character_stays_out_of_the_output(tokenizer):
    assert join(complete(tokenizer, *continuation(tokenizer, "a \N{REPLACEMENT CHARACTER}", " b"))).text == " b"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, " b"),
        ({"skip_special_tokens": False}, " b"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, " b</s>"),
    ],
)
def test_the_stop_token_is_shown_only_on_request(tokenizer, options, text):
    prompt, token_ids = continuation(tokenizer, "a", " b")
    output = join(complete(tokenizer, prompt, [*token_ids, EOS], "stop", **options))
    assert (output.text, output.token_ids[-1], output.stop_reason) == (text, EOS, None)


def test_stop_strings_wait_for_min_tokens(tokenizer):
    output = join(complete(tokenizer, *continuation(tokenizer, "a", " b a b a"), stop="b", min_tokens=2))
    assert output.text == " b a "


def test_a_token_reads_with_its_leading_space(tokenizer):
    assert [tokenizer.decode([token]) for token in [*continuation(tokenizer, "a", " b")[1], EOS]] == [" b", "</s>"]


@pytest.mark.parametrize(("stop", "text", "reason"), [("<eot>", " b", "stop"), ("<eot> c", " b a", "length")])
def test_a_stop_string_sees_special_tokens_that_the_text_leaves_out(tokenizer, stop, text, reason):
    prompt, (b, a) = continuation(tokenizer, "a", " b a")
    output = join(complete(tokenizer, prompt, [b, tokenizer.special_tokens["<eot>"], a], stop=stop))
    assert (output.text, output.finish_reason, output.stop_reason) == (text, reason, stop if reason == "stop" else None)


def test_a_chats_reply_begins_as_the_tokenizer_begins_a_text(tokenizer):
    prompt, token_ids = continuation(tokenizer, "a", " b a")
    assert join(complete(tokenizer, prompt, token_ids, reply=ReplyFormat())).text == tokenizer.backend.decode(token_ids)
    assert join(complete(tokenizer, prompt, token_ids, reply=ReplyFormat(starts_message=False))).text == " b a"
