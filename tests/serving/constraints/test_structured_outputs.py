"""A random model has no idea of JSON, so whatever validates here does so by the mask alone."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest

from meshserve import GuidedDecodingParams, SamplingParams, StructuredOutputsParams
from meshserve.serving.constraints.grammars import Grammars
from meshserve.serving.constraints.masks import TokenMask
from tests.references.compare import reference_cases


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    name: str = pydantic.Field(max_length=5)


def shaped(max_tokens=200, settings=None, **structure):
    return SamplingParams(
        structured_outputs=StructuredOutputsParams(**structure), max_tokens=max_tokens, **(settings or {})
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"stop": [":"], "stop_token_ids": range(200), "ignore_eos": True},
        {"min_tokens": 199, "top_k": 3},
    ],
    ids=str,
)
def test_json_that_finishes_validates(llm, settings):
    (result,) = llm.generate("a", shaped(None, settings={"n": 6, "seed": 0, **settings}, json=Pet))
    for output in result.outputs:
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), Pet.model_json_schema())


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]+x"}, "[0-9]{3}-[a-c]+x"),
        ({"json": {"type": "string", "pattern": r"^\d{3}$"}}, '"[0-9]{3}"'),
        ({"choice": ["yes", "yes, 日本", 'say "\\"', "😀"]}, r'yes|yes, 日本|say "\\"|😀'),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= "a" | "b" item'}, r"\(b*a\)"),
        ({"grammar": 'start: "[" NUMBER "]"\nNUMBER: /[0-9]{2}/'}, r"\[\d\d\]"),
        (
            {
                "json": '{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}',
                "disable_any_whitespace": True,
            },
            r"\[1, 1\]",
        ),
    ],
)
def test_each_kind_of_structure(llm, structure, pattern):
    (result,) = llm.generate("a", shaped(settings={"n": 4, "seed": 0}, **structure))
    assert all(re.fullmatch(pattern, output.text) for output in result.outputs)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
        {
            "type": "object",
            "propertyNames": {"enum": ["a"]},
            "additionalProperties": {"type": "null"},
            "required": ["a"],
        },
        {"type": "array", "uniqueItems": False, "maxItems": 1, "items": {"anyOf": [{"not": {}}, {"type": "null"}]}},
        {"type": "string", "format": "password", "maxLength": 2},
        {"type": "object", "properties": {"not": {"const": 1}}, "required": ["not"], "additionalProperties": False},
        {
            "type": "object",
            "properties": {f"p{n}": {"type": "null"} for n in range(520)},
            "additionalProperties": False,
        },
    ],
    ids=["record", "enum keys", "zod's optional", "a format", "a keyword as a name", "520 optional properties"],
)
def test_schemas_as_libraries_write_them(llm, schema):
    for output in llm.generate("a", shaped(settings={"n": 4, "seed": 0}, json=schema, disable_any_whitespace=True))[
        0
    ].outputs:
        jsonschema.validate(json.loads(output.text), schema)


def test_whitespace_is_bounded_even_for_a_model_that_wants_nothing_else(llm):
    spaces = dict.fromkeys(llm.get_tokenizer().encode(" ", add_special_tokens=False), 100)
    schema = {"type": "array", "maxItems": 0, "x-guidance": {"whitespace_pattern": " +"}}
    (result,) = llm.generate("a", shaped(settings={"logit_bias": spaces}, json=schema))
    assert result.outputs[0].text == "[" + " " * 24 + "]"


def test_constrained_and_free_requests_share_a_batch_through_preemptions(open_llm):
    cases = reference_cases("llama3")[1:4]
    free = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    prompts = [{"prompt_token_ids": case["prompt"]} for case in cases for _ in range(2)]
    with open_llm(num_gpu_blocks_override=8) as llm:
        llm.generate("a", shaped(regex="(ab){30}"))
        results = llm.generate(prompts, [free, shaped(regex="(ab){30}")] * 3)
        assert llm._client.load.preemptions
    assert [result.outputs[0].token_ids for result in results[::2]] == [case["output"] for case in cases]
    assert [result.outputs[0].text for result in results[1::2]] == ["ab" * 30] * 3


def test_a_slow_compile_in_the_engine_stalls_nobody_else(llm, monkeypatch):
    compiling = threading.Event()
    release = threading.Event()
    compile = Grammars._compile

    def held_up(grammars, text):
        if grammars is not llm._builder.grammars:
            compiling.set()
            release.wait()
        return compile(grammars, text)

    monkeypatch.setattr(Grammars, "_compile", held_up)
    results = []
    waiting = threading.Thread(target=lambda: results.extend(llm.generate("a", shaped(choice=["held up"]))))
    waiting.start()
    assert compiling.wait(60)
    assert llm.generate("a")[0].finished
    release.set()
    waiting.join()
    assert results[0].outputs[0].text == "held up"


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "json_object": True}, "has json_object and regex"),
        ({"json": "{"}, "not a valid schema"),
        ({"choice": []}, "choice must be text"),
        ({"regex": "(a"}, "cannot be compiled"),
        ({"grammar": "start: nothing"}, "cannot be compiled"),
        ({"json": {"$ref": "#/$defs/gone"}}, "cannot be compiled"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
    ],
)
def test_a_bad_structure_is_refused(llm, structure, message):
    with pytest.raises(ValueError, match=message):
        llm.generate("a", shaped(**structure))


def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    chain = "start: r0\n" + "".join(f'r{n}:"a" r{n + 1}\n' for n in range(28_000)) + 'r28000:"a"'
    assert llm.generate("a", shaped(max_tokens=3, grammar=chain))[0].outputs[0].text == "aaa"


def test_a_number_never_equals_an_exclusive_bound(llm):
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    (result,) = llm.generate("a", shaped(settings={"n": 16, "seed": 1}, json=schema))
    assert all(0 < float(output.text) <= 0.5 for output in result.outputs if output.finish_reason == "stop")


def test_thousands_of_choices(llm):
    labels = [f"label{n}" for n in range(2500)]
    assert llm.generate("a", shaped(choice=labels))[0].outputs[0].text in labels


def test_a_mask_that_stalls_fails_its_own_request_alone(llm, monkeypatch):
    release = threading.Event()
    allowed = TokenMask.allowed
    monkeypatch.setattr(TokenMask, "allowed", lambda mask: release.wait() if mask.compiled else allowed(mask))
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(llm.generate, "a", SamplingParams(allowed_token_ids=[7], max_tokens=200))
        with pytest.raises(ValueError, match="too complex"):
            llm.generate("a", shaped(settings={"n": 2}, regex="a+"))
        assert other.result()[0].outputs[0].token_ids == [7] * 200
    release.set()


def test_a_dead_end_fails_that_request_alone(llm):
    letter = llm.get_tokenizer().encode("a", add_special_tokens=False)
    with pytest.raises(ValueError, match="leave no token to choose"):
        llm.generate("a", shaped(settings={"allowed_token_ids": letter}, regex="aab"))
    older_spelling = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["fine"]))
    assert llm.generate("a", older_spelling)[0].outputs[0].text == "fine"


def test_bad_words_are_never_completed(llm):
    letters = llm.get_tokenizer().encode("xy", add_special_tokens=False)
    params = SamplingParams(allowed_token_ids=letters, bad_words=["xx", "yy"], max_tokens=10, seed=0)
    assert llm.generate("a", params)[0].outputs[0].text in ("xy" * 5, "yx" * 5)


def test_a_grammar_that_takes_too_long_to_compile_is_refused_and_not_compiled_again(llm, monkeypatch):
    llm.generate("Hello", shaped(choice=["a"]))
    started = []
    monkeypatch.setattr("meshserve.serving.constraints.grammars.COMPILE_SECONDS", 0.05)
    monkeypatch.setattr(Grammars, "_compile", lambda *_: started.append(threading.Event()) or started[-1].wait(5))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"too complex to compile within 0\.05 s"):
            llm.generate("Hello", shaped(regex="never compiled"))
    (compiling,) = started
    compiling.set()
