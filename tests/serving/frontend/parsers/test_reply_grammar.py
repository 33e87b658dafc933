"""What a grammar for a JSON answer lets a model write around it, with its tags as special tokens and as text."""

import pytest
from tokenizers import AddedToken

from meshserve import StructuredOutputsParams
from meshserve.serving.constraints.grammars import Grammars, grammar_text
from meshserve.serving.frontend.parsers.registry import REASONING_FORMATS, TOOL_FORMATS
from meshserve.serving.frontend.parsers.reply_format import ReplyFormat
from meshserve.serving.frontend.parsers.reply_grammar import around_answer
from meshserve.serving.protocol.engine_messages import Vocabulary
from tests.tiny_models import EOS, byte_level_tokenizer

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# By the names of their parsers: what may come before an answer, and a call.
REPLIES = {
    ("openai_gptoss", "openai"): (
        f"{ANALYSIS}<|channel|>final<|message|>",
        f"{ANALYSIS}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{}}",
    ),
    ("gemma4", "gemma4"): ("<|channel>thought\nHm.<channel|>", '<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>'),
    ("qwen3", "llama3_json"): ("\n<think>a<b</think>\n\n", '{"name": "f", "parameters": {"a": 1}}'),
    ("mistral", "mistral"): ("", "[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{}"),
}


@pytest.mark.parametrize("is_special", [True, False])
@pytest.mark.parametrize("parsers", REPLIES, ids="+".join)
def test_it_takes_an_answer_or_a_call_and_nothing_else(parsers, is_special):
    reply = ReplyFormat(reasoning=REASONING_FORMATS[parsers[0]], tools=TOOL_FORMATS[parsers[1]], functions={"f": None})
    markers = reply.markers if is_special else ()
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([AddedToken(marker, normalized=False) for marker in markers])
    special_ids = {marker: tokenizer.token_to_id(marker) for marker in markers}
    grammar = around_answer(grammar_text(StructuredOutputsParams(json=SCHEMA)), reply, special_ids, may_call=True)
    compiled = Grammars(Vocabulary(tokenizer.to_str(), tokenizer.get_vocab_size(), (EOS,))).matcher(grammar)

    def takes(text):
        matcher = compiled.deep_copy()
        return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False).ids) and matcher.is_accepting()

    before, call = REPLIES[parsers]
    assert all(map(takes, [call, before + '{"name": "f"}', before + '{"name": "Ada"}']))
    assert not any(map(takes, [before, before + "No.", before + '{"age": 1}']))
