"""The scheduler against a pretend device whose pages remember exactly which prefix was written to them."""

import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from meshserve import SamplingParams
from meshserve.serving.messages import TokenRequest
from meshserve.serving.scheduling.scheduler import Capacity, Scheduler

PAGE, STOP = 4, 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 12


def run_alone(request):
    tokens = list(request.prompt)
    while True:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids or len(tokens) == len(request.prompt) + request.max_tokens:
            return tokens[len(request.prompt) :]


def make_request(number, prompt, max_tokens, *, stops=False, scored=False):
    params = SamplingParams(prompt_logprobs=0 if scored else None)
    return TokenRequest(number, prompt, params, 0, max_tokens, frozenset([STOP] if stops else []))


class Simulation:
    """Plans each step before reading the one before, as the engine does."""

    def __init__(self, capacity, prefix_caching=True):
        self.capacity, self.scheduler = capacity, Scheduler(capacity, prefix_caching=prefix_caching)
        self.cache, self.last_tokens, self.in_flight = {}, {}, []
        self.outputs, self.scored, self.finished = {}, {}, set()

    def step(self):
        plan = self.scheduler.plan()
        assert plan.tokens == sum(chunk.end - chunk.start for chunk in plan.chunks) <= self.capacity.max_step_tokens
        assert len({chunk.slot for chunk in plan.chunks}) == len(plan.chunks) <= self.capacity.max_sequences
        previous, self.in_flight = self.in_flight, self._run(plan)
        for sequence, token in previous:
            if (number := sequence.request.id) in self.scheduler:
                self.outputs.setdefault(number, []).append(token)
                if self.scheduler.record(sequence, token):
                    self.finished.add(number)
        held = {page for sequence in self.scheduler._running.values() for page in sequence.pages}
        assert len(held) == self.scheduler.load.pages_in_use
        return plan

    def _run(self, plan):
        def entry(sequence, position):
            return sequence.pages[position // PAGE], position % PAGE

        contexts, written = [], []
        for sequence, slot, start, end, _, scored in plan.chunks:
            assert all(start <= position < end for position in scored)
            self.scored.setdefault(sequence.request.id, []).extend(scored)
            context = sequence.token_ids[:end]
            if len(context) < end:
                assert (start, end) == (len(context), len(context) + 1)
                context.append(self.last_tokens[slot])
            contexts.append(context)
            for position in range(start, end):
                self.cache[entry(sequence, position)] = context[: position + 1]
                written.append(entry(sequence, position))
        assert len(set(written)) == len(written)

        sampled = []
        for chunk, context in zip(plan.chunks, contexts, strict=True):
            for position in range(chunk.end):
                assert self.cache[entry(chunk.sequence, position)] == context[: position + 1]
            if chunk.samples:
                self.last_tokens[chunk.slot] = next_token(context)
                sampled.append((chunk.sequence, self.last_tokens[chunk.slot]))
        return sampled

    def drain(self):
        for _ in range(5000):
            if not self.scheduler:
                return
            self.step()
        raise AssertionError("a request never ended")


arrivals = st.tuples(
    # Two symbols in runs of two, so that prompts often share pages.
    st.lists(st.sampled_from([[1, 1], [1, 2], [1]]), min_size=1, max_size=10).map(lambda runs: [*sum(runs, [])]),  # noqa: RUF017
    st.integers(1, 20),
    st.fixed_dictionaries({"stops": st.booleans(), "scored": st.booleans()}),
    # Steps to run before the next arrival, and how many arrivals back a request is aborted.
    st.integers(0, 3),
    st.none() | st.none() | st.integers(0, 4),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(arrivals, max_size=14), st.integers(6, 16), st.integers(1, 6), st.integers(0, 12), st.booleans())
def test_every_request_ends_as_it_would_alone_and_no_page_leaks(arriving, pages, slots, spare_tokens, prefix_caching):
    simulation = Simulation(Capacity(pages, PAGE, pages * PAGE, slots, slots + spare_tokens), prefix_caching)
    requests, aborted = [], set()
    for number, (prompt, max_tokens, options, steps, abort) in enumerate(arriving):
        requests.append(make_request(number, prompt, min(max_tokens, pages * PAGE - len(prompt)), **options))
        simulation.scheduler.add(requests[-1])
        for _ in range(steps):
            simulation.step()
        if abort is not None:
            simulation.scheduler.remove(number - abort)
            aborted.add(number - abort)
    simulation.drain()

    assert simulation.scheduler.load.pages_in_use == 0
    for request in requests:
        output, expected = simulation.outputs.get(request.id, []), run_alone(request)
        assert output == expected[: len(output)]
        if request.id not in aborted:
            assert output == expected
            assert request.id in simulation.finished
            wanted = len(request.prompt) - 1 if request.params.prompt_logprobs is not None else 0
            assert simulation.scored[request.id] == list(range(wanted))


def test_decodes_ride_along_with_a_long_prompt():
    simulation = Simulation(Capacity(32, PAGE, 64, 4, 8))
    simulation.scheduler.add(make_request(0, [1, 2], 20))
    simulation.step()
    simulation.scheduler.add(make_request(1, [3] * 20, 1))
    sizes = [[chunk.end - chunk.start for chunk in simulation.step().chunks] for _ in range(4)]
    assert sizes == [[1, 7], [1, 7], [1, 6], [1]]


def test_samples_of_one_prompt_share_its_pages_from_the_first_step():
    simulation = Simulation(Capacity(32, PAGE, 64, 4, 32))
    for number in range(3):
        simulation.scheduler.add(make_request(number, [5] * 13, 2))
    assert simulation.step().tokens == 13 + 1 + 1
    assert simulation.scheduler.load.pages_in_use == 3 + 3


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(Capacity(7, PAGE, 28, 1, 32))

    def cached_tokens(number, prompt):
        simulation.scheduler.add(make_request(number, prompt, 1))
        (chunk,) = simulation.step().chunks
        simulation.drain()
        return chunk.start

    prompts = [[1] * 13, [2] * 13, [3] * 5, [2] * 13, [1] * 13]
    assert [cached_tokens(number, prompt) for number, prompt in enumerate(prompts)] == [0, 0, 0, 12, 8]
