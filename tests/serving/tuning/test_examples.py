import json

import numpy as np
import pytest

from meshserve.serving.tuning.batches import Batches
from meshserve.serving.tuning.examples import Passage, read_examples, tokenize
from tests.references.tuning import EXAMPLES, turns

LINES = [json.dumps(example, ensure_ascii=False) for example in (*EXAMPLES, {"text": "Café\u2028\x85crème"})]


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \n\n")])
def test_a_file_as_editors_save_it(tmp_path, start, end):
    (file := tmp_path / "examples.jsonl").write_bytes((start + end.join(LINES)).encode())
    assert list(read_examples(file).values()) == list(map(json.loads, LINES))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', " is not JSON"),
        (b'{"text": "caf\xe9"}', " is not UTF-8"),
        (b'{"prompt": "a", "completion": "b"}', ' must have either "messages" or "text"'),
        (b'{"text": 7}', ": text must be a string"),
        (b'{"messages": "Hello"}', ": messages must be a list"),
        (b'{"messages": [{"role": "user", "content": "Hi"}]}', ": it has no answer to learn"),
        (b'{"messages": [{"role": "robot", "content": "Hi"}]}', ": .*no robots"),
        (b'{"messages": [{"role": "Assistant", "content": "Hi"}]}', r": messages\[0\].role must be .*'Assistant'"),
        (b'{"messages": [{"role": "assistant", "contnet": "Hi"}]}', r": messages\[0\] has no content"),
        (json.dumps({"text": "x" * 300}).encode(), ": it has 302 tokens, but max_model_len is 256"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named(llm, tmp_path, line, message):
    (file := tmp_path / "examples.jsonl").write_bytes(LINES[0].encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"examples.jsonl, line 3{message}"):
        llm.tune(file, output_dir=tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


def learned_texts(llm, example):
    (passages,) = tokenize({"it": example}, llm._builder)
    return [llm.get_tokenizer().decode(token_ids[learned]) for token_ids, learned in passages]


def test_only_answers_are_learned(llm):
    assert learned_texts(llm, turns("One", "Two", "Three", "Four", "Five")) == [" Two<eot> Four<eot>"]


def test_a_template_that_rewrites_earlier_turns_makes_a_passage_of_each(open_llm):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content if loop.last or m.role == 'user' else '' }}<eot>"
    with open_llm(chat_template=template + "{% endfor %}{{ 'assistant:' * add_generation_prompt }}") as llm:
        assert learned_texts(llm, turns("One", "Two", "Three", "Four")) == ["Two<eot>", "Four<eot>"]


def test_an_epoch_learns_each_token_once_in_micro_batches_of_a_bounded_size():
    tokens = np.split(np.arange(600, dtype=np.int32), [2, 50, 60, 124, 170, 230, 290, 350, 410, 470, 535])
    batches = Batches([[Passage(each, each % 3 > 0)] for each in tokens], batch_size=4, most_tokens=128, seed=0)
    micro_batches = [batch for step in range(3) for batch in batches[step]]
    assert {len(batch.token_ids) for batch in micro_batches} == {batches.tokens}
    assert batches.tokens <= 128
    assert all(np.array_equal(batch.token_ids[batch.predicting] + 1, batch.targets) for batch in micro_batches)
    learned = sorted(token for batch in micro_batches for token in batch.targets)
    assert learned == [token for each in tokens for token in each[1:] if token % 3]
