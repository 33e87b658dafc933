"""Who goes first, on a scripted runner."""

import pytest

from meshserve.serving.protocol.engine_messages import Submit
from tests.scripted_runner import ScriptedEngine, token_request

PRIORITY = {"scheduling_policy": "priority"}


def steps_to_first_token(engine, request):
    engine.send(Submit([request]))
    for steps in range(1, 200):
        engine.step()
        if engine.tokens(request.id):
            return steps
    raise AssertionError("it never started")


def assert_all_end_right(engine, requests):
    engine.finish()
    for request in requests:
        start = len(request.prompt)
        assert engine.tokens(request.id) == [position % 64 for position in range(start, start + request.max_tokens)]


def test_a_short_prompt_passes_two_long_ones_and_its_stream_never_skips_a_step():
    engine = ScriptedEngine(num_pages=512, max_model_len=512)
    requests = [token_request(0, 400), token_request(1, 400), token_request(2, 5, 10)]
    engine.send(Submit(requests[:1]), Submit(requests[1:2]))
    engine.step(2)
    assert steps_to_first_token(engine, requests[2]) == 2
    engine.step(9)
    assert (len(engine.tokens(2)), engine.tokens(0)) == (10, [])
    assert_all_end_right(engine, requests)


def test_prompts_of_one_length_do_not_share_steps():
    engine = ScriptedEngine()
    engine.send(Submit([token_request(0, 40)]), Submit([token_request(1, 40)]))
    engine.step(2)
    assert [[chunk.sequence.request.id for chunk in batch.chunks] for batch in engine.runner.batches] == [[0], [0]]


@pytest.mark.parametrize("limit", [{}, {"num_pages": 20, "max_sequences": 16}], ids=["slots", "pages"])
def test_many_samples_of_one_request_give_way_to_another(limit):
    engine = ScriptedEngine(**limit)
    requests = [token_request(number, 3, 50) for number in range(17)]
    engine.send(Submit(requests[:-1]))
    engine.step(6)
    assert steps_to_first_token(engine, requests[-1]) <= 6
    assert_all_end_right(engine, requests)


def test_separate_requests_are_served_as_they_came():
    engine = ScriptedEngine()
    engine.send(*(Submit([token_request(number, 3, 10)]) for number in range(6)))
    engine.finish()
    assert [number for report in engine.reports for number in report.admitted] == [*range(6)]
    assert engine.load.preemptions == 0


def test_a_lower_priority_number_goes_first_and_preempts_the_highest():
    engine = ScriptedEngine(arguments=PRIORITY, max_sequences=2)
    requests = [token_request(number, 3, 30, priority=priority) for number, priority in enumerate([5, 1, 9, 3, 0])]
    engine.send(Submit(requests[:1]))
    engine.step()
    engine.send(Submit(requests[1:2]), Submit(requests[2:3]))
    engine.step(3)
    assert steps_to_first_token(engine, requests[4]) == 2
    engine.send(Submit(requests[3:4]))
    assert_all_end_right(engine, requests)
    assert [number for report in engine.reports for number in report.admitted] == [0, 1, 4, 3, 0, 2]


def test_a_moved_request_goes_on_from_its_last_token_ahead_of_the_queue():
    engine = ScriptedEngine(max_sequences=1)
    engine.send(Submit([token_request(0)]), Submit([token_request(1, 3, 5, generated=[3, 4, 5])]))
    engine.finish()
    assert (engine.reports[0].admitted, engine.tokens(1)) == ((1,), [6, 7])


def test_a_short_prompt_passes_one_that_is_waiting_for_pages():
    engine = ScriptedEngine(num_pages=100, max_model_len=400)
    requests = [token_request(0, 240, 100), token_request(1, 240), token_request(2, 5)]
    engine.send(Submit(requests[:1]), Submit(requests[1:2]))
    engine.step(20)
    assert steps_to_first_token(engine, requests[2]) == 2
    assert_all_end_right(engine, requests)


def test_an_urgent_prompt_takes_all_the_pages_that_it_needs_at_once():
    engine = ScriptedEngine(arguments=PRIORITY, num_pages=100, max_model_len=400, max_sequences=32, max_step_tokens=400)
    requests = [*(token_request(number, 12, 40, priority=5) for number in range(20)), token_request(20, 360)]
    engine.send(*(Submit([request]) for request in requests[:-1]))
    engine.step(2)
    assert steps_to_first_token(engine, requests[-1]) == 3
    assert_all_end_right(engine, requests)


def test_nothing_is_preempted_for_a_prompt_that_could_not_start():
    engine = ScriptedEngine(num_pages=2048, max_model_len=512, max_sequences=8)
    engine.send(Submit([token_request(number, 1, 200) for number in range(8)]))
    engine.step(2)
    engine.send(*(Submit([token_request(number, 300)]) for number in range(8, 12)))
    engine.step(25)
    assert engine.load.preemptions == 1
