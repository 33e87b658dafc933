"""Where a recurrent model's prefix cache resumes. `test_scheduler.py` checks that what it resumes from is right."""

import pytest

from meshserve.serving.protocol.engine_messages import Submit
from tests.scripted_runner import ScriptedEngine, token_request

SYSTEM = [*range(1, 22)]


@pytest.fixture
def engine():
    return ScriptedEngine(state_slots=8, num_pages=256, max_model_len=256, max_step_tokens=64)


def cached_tokens(engine, *prompts, max_tokens=2):
    """Runs the prompts together."""
    numbers = range(len(engine.reports) * 10, len(engine.reports) * 10 + len(prompts))
    engine.send(
        Submit([token_request(n, prompt=[*p], max_tokens=max_tokens) for n, p in zip(numbers, prompts, strict=True)])
    )
    engine.finish()
    return [engine.updates(number)[0].cached_tokens for number in numbers]


def test_a_next_turn_resumes_at_the_last_page_of_the_answer(engine):
    cached_tokens(engine, SYSTEM, max_tokens=30)
    assert cached_tokens(engine, SYSTEM + engine.tokens(0) + [7, 7]) == [48]


def test_a_next_turn_that_rewrites_the_answer_and_the_prompts_tail_resumes_before_that(engine):
    cached_tokens(engine, SYSTEM, max_tokens=100)
    assert cached_tokens(engine, SYSTEM[:-5] + [50] * 9) == [12]


def test_the_second_prompt_with_a_shared_start_leaves_a_snapshot_there_for_the_third(engine):
    assert [cached_tokens(engine, SYSTEM + [token] * 20) for token in (40, 41, 42)] == [[0], [0], [20]]


def test_samples_of_one_prompt_wait_a_step_for_its_snapshot(engine):
    assert cached_tokens(engine, SYSTEM, SYSTEM, SYSTEM) == [0, 12, 12]


def test_a_long_prompt_leaves_a_snapshot_in_each_chunk(engine):
    document = [number % 61 for number in range(200)]
    cached_tokens(engine, document)
    assert cached_tokens(engine, document[:150] + [63] * 5) == [128]
