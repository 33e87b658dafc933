import itertools

import numpy as np

from meshserve import SamplingParams
from meshserve.model.adapters.adapter import Adapter, LoRAWeights
from meshserve.serving.cluster.router import Router
from meshserve.serving.protocol.engine_messages import (
    Abort,
    EngineLoad,
    ForgetAdapter,
    StepReport,
    Submit,
    TokenRequest,
    TokenUpdate,
)

IDS = itertools.count()
LONG = list(range(1000))


def make_router(replicas=2, cache_tokens=9999):
    router = Router()
    for replica in range(replicas):
        router.add(replica, cache_tokens)
    return router


def request(prompt, max_tokens=100, **fields):
    return TokenRequest(next(IDS), prompt, SamplingParams(), 0, max_tokens, frozenset(), **fields)


def replica_of(router, sample):
    ((replica, _),) = router.route(Submit([sample]))
    return replica


def finish(router, replica, sample):
    return router.merged(replica, StepReport([TokenUpdate(sample.id, 0, "stop", None, 0, None)], EngineLoad(), {}))


def give_token(router, replica, sample, token_id):
    router.merged(replica, StepReport([], EngineLoad(), {}, fast_path_tokens={sample.id: token_id}))


def released(router):
    return [(replica, each.id, each.generated) for replica, submit in router.release() for each in submit.requests]


def test_a_batch_is_shared_evenly_and_a_prompts_samples_stay_together():
    prompts = [[number] * 10 for number in range(6)]
    parts = dict(make_router(3).route(Submit([request(prompt) for prompt in prompts for _ in "ab"])))
    assert [[sample.prompt[0] for sample in parts[replica].requests] for replica in range(3)] == [
        [0, 0, 3, 3], [1, 1, 4, 4], [2, 2, 5, 5],
    ]  # fmt: skip


def test_a_prefix_draws_requests_until_waiting_costs_more_than_computing_it():
    router = make_router()
    first = request(LONG)
    finish(router, replica_of(router, first), first)
    assert [replica_of(router, request([*LONG, number], 200)) for number in range(6)] == [0, 0, 0, 0, 1, 0]


def test_under_load_a_prefix_outweighs_a_small_imbalance():
    router = make_router()
    first = request(LONG)
    finish(router, replica_of(router, first), first)
    router.route(Submit([request([number]) for number in range(200)]))
    assert {replica_of(router, request([*LONG, number])) for number in range(30)} == {0}


def test_a_prefix_is_forgotten_once_the_cache_could_not_hold_it():
    router = make_router(cache_tokens=1000)
    for sample in (request(LONG), request([1]), request(LONG[::-1])):
        finish(router, replica_of(router, sample), sample)
    assert replica_of(router, request(LONG)) == 1


def test_aborts_follow_their_requests_and_a_lost_replica_gets_no_more():
    router = make_router()
    samples = [request([number]) for number in range(4)]
    router.route(Submit(samples))
    assert router.route(Abort([samples[1].id, -1])) == [(1, Abort([samples[1].id]))]
    router.merged(0, StepReport([], EngineLoad(running=2, steps=5), {}))
    assert router.drop(0) == []
    load = router.merged(1, StepReport([], EngineLoad(running=1, steps=3), {})).load
    assert load == EngineLoad(running=1, waiting=2, steps=8)
    router.release()
    assert {replica_of(router, request([number])) for number in range(3)} == {1}


def test_suspects_move_one_at_a_time_and_only_the_guilty_one_fails():
    router = make_router(1)
    innocent, guilty, last = samples = [request([number]) for number in range(3)]
    router.route(Submit(samples))
    give_token(router, 0, innocent, 7)
    router.drop(0)
    assert released(router) == []
    router.add(1, 9999)
    assert released(router) == [(1, innocent.id, [7])]
    give_token(router, 1, innocent, 8)
    assert released(router) == []
    give_token(router, 1, innocent, 9)
    assert released(router) == [(1, guilty.id, [])]
    assert router.drop(1) == [guilty.id]
    router.add(0, 9999)
    assert released(router) == [(0, last.id, [])]
    finish(router, 0, last)
    assert released(router) == [(0, innocent.id, [7, 8, 9])]


def test_a_moved_request_brings_an_adapter_that_has_been_forgotten_since():
    router = make_router()
    adapter = Adapter(b"digest", {"lm_head": LoRAWeights(np.ones((1, 1)), np.ones((1, 1)))})
    for command in (adapter, Submit([request([1], adapter=adapter._replace(layers={}))]), ForgetAdapter(b"digest")):
        router.route(command)
    router.drop(0)
    router.heard_from(1)
    assert [type(command) for _, command in router.release()] == [Adapter, Submit, ForgetAdapter]


def test_replicas_that_fail_together_blame_nobody():
    router = make_router(3)
    router.route(Submit([request([number]) for number in range(6)]))
    assert (router.drop(0), released(router), router.drop(1)) == ([], [], [])


def test_the_samples_of_a_guilty_prompt_end_only_two_replicas():
    router = make_router(3)
    samples = [request(LONG) for _ in range(4)]
    router.route(Submit(samples))
    router.drop(0)
    router.heard_from(1), router.heard_from(2)
    ((replica, _, _),) = released(router)
    assert router.drop(replica) == [sample.id for sample in samples]
