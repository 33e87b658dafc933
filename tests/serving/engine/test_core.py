"""The engine's step, on a scripted runner."""

import pytest

from meshserve import SamplingParams
from meshserve.serving.protocol.engine_messages import (
    Abort,
    Constraints,
    NewWeights,
    Shutdown,
    Submit,
    Trace,
    UtilityCall,
    UtilityResult,
)
from tests.scripted_runner import ScriptedEngine, counting, token_request

NGRAMS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}
DRAFT_MODEL = {"model": "none", "num_speculative_tokens": 3, "backoff": False}


def served(*requests, **options):
    engine = ScriptedEngine(**options)
    engine.send(Submit(list(requests)))
    engine.finish()
    return engine


def test_a_step_is_dispatched_before_the_one_before_it_is_read():
    engine = served(token_request(0, max_tokens=3))
    order = "execute 1, sample 1, execute 2, sample 2, result 1, execute 3, sample 3, result 2, result 3"
    assert ", ".join(engine.runner.calls) == order
    assert [update[1:3] for update in engine.updates(0)] == [(3, None), (4, None), (5, "length")]


def test_a_masked_step_reads_the_last_token_while_its_model_runs():
    engine = served(token_request(0, max_tokens=3, constraints=Constraints(None, [4, 9], [[4, 4]])))
    assert ", ".join(engine.runner.calls[:5]) == "execute 1, sample 1, execute 2, result 1, sample 2"
    assert engine.tokens(0) == [4, 9, 4]


def test_a_request_with_no_token_left_fails_alone():
    stuck = token_request(0, constraints=Constraints(None, [4], [[4, 4]]))
    engine = served(stuck, token_request(1))
    assert [report.failures for report in engine.reports if report.failures] == [
        {0: "allowed_token_ids, bad_words and the output's structure leave no token to choose"}
    ]
    assert engine.tokens(0) == [4]
    assert engine.tokens(1) == [3, 4, 5, 6]
    assert engine.load.pages_in_use == 0


def test_the_token_that_was_in_flight_at_a_stop_is_dropped():
    engine = served(token_request(0, max_tokens=20, stop=[4]))
    assert [update[1:3] for update in engine.updates(0)] == [(3, None), (4, "stop")]
    assert len(engine.runner.batches) == 3


@pytest.mark.parametrize("steps_before", range(5))
def test_an_abort_at_any_moment_frees_the_request_and_spares_the_others(steps_before):
    engine = ScriptedEngine(max_sequences=2)
    engine.send(Submit([token_request(number, 20, 10) for number in range(3)]))
    engine.step(steps_before)
    seen = engine.tokens(1)
    engine.send(Abort([1, 99]))
    engine.finish()
    assert engine.tokens(1) == seen
    assert engine.tokens(0) == engine.tokens(2) == list(range(20, 30))
    assert engine.load[:3] == (0, 0, 0)


@pytest.mark.parametrize("stages", [1, 3])
def test_preempted_requests_go_on_where_they_were(stages):
    engine = served(*(token_request(number, 5, 18) for number in range(4)), num_pages=9, stages=stages)
    assert engine.load.preemptions > 0
    assert [engine.tokens(number) for number in range(4)] == [list(range(5, 23))] * 4


def test_prompt_logprobs_of_every_chunk_come_with_the_first_token():
    prompt = list(range(1, 41))
    first, *later = served(token_request(0, prompt=prompt, params=SamplingParams(prompt_logprobs=0))).updates(0)
    assert [entry.token_id for entry in first.prompt_logprobs] == prompt[1:]
    assert [update.prompt_logprobs for update in later] == [None] * 3


@pytest.mark.parametrize(
    ("task", "error", "cached_tokens"),
    [(NewWeights("new"), None, 0), (NewWeights("new"), "no", 8), (Trace(None), None, 8)],
)
def test_a_utility_call_runs_between_steps_and_new_weights_drop_the_cache(task, error, cached_tokens):
    prompt = list(range(10))
    engine = served(token_request(0, prompt=prompt))
    engine.runner.task_error = error
    engine.send(Submit([token_request(1, max_tokens=9)]))
    engine.step(2)
    engine.send(UtilityCall(7, task))
    engine.finish()
    before = engine.runner.calls[: engine.runner.calls.index(type(task).__name__)]
    assert sum(call.startswith("execute") for call in before) == sum(call.startswith("result") for call in before)
    assert [result for report in engine.reports for result in report.utility_results] == [UtilityResult(7, error)]
    assert engine.tokens(1) == list(range(3, 12))

    engine.send(Submit([token_request(2, prompt=prompt)]))
    engine.finish()
    assert engine.updates(2)[0].cached_tokens == cached_tokens


def test_accepted_draft_tokens_save_steps_and_a_stop_among_them_holds():
    def looping(request, position):
        return 9 if position == 30 else position % 3

    request = token_request(0, prompt=[0, 1, 2], max_tokens=40, stop=[9])
    engine = served(request, script=looping, arguments=NGRAMS, max_draft_tokens=3)
    assert engine.tokens(0) == [looping(request, position) for position in range(3, 31)]
    assert engine.load.accepted_tokens >= 15
    assert engine.load.steps < 14


@pytest.mark.parametrize(("draft_script", "is_right"), [(counting, True), (lambda *_: 0, False)])
def test_a_draft_model_is_kept_only_while_it_is_right(draft_script, is_right):
    arguments = {"speculative_config": DRAFT_MODEL}
    engine = served(token_request(1, max_tokens=56), arguments=arguments, draft_script=draft_script, max_draft_tokens=3)
    assert engine.tokens(1) == list(range(3, 59))
    assert engine.load.accepted_tokens == (engine.load.draft_tokens if is_right else 0)
    assert engine.load.drafts >= 12 if is_right else 0 < engine.load.drafts < 5


def test_a_full_batch_is_not_drafted_for():
    arguments = {"speculative_config": DRAFT_MODEL | {"disable_by_batch_size": 2}}
    requests = [token_request(number, max_tokens=20) for number in range(3)]
    assert served(*requests, arguments=arguments, draft_script=counting, max_draft_tokens=3).load.drafts == 0


def test_a_shutdown_ends_the_loop_even_with_work_left():
    assert not ScriptedEngine().send(Submit([token_request(0)]), Shutdown())
