"""The scheduler against a pretend device whose pages remember exactly which prefix was written to them."""

import collections
import dataclasses
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshserve import SamplingParams
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import Chunk, StateAccess
from meshserve.serving.engine.scheduler.scheduler import Scheduler
from meshserve.serving.protocol.engine_messages import PromptImage, TokenRequest

PAGE = 4
STOP = 0
IMAGE = 20
SEPARATOR = 21
TILE_FEATURES = 2
# Its rows cross two tiles each, as LLaVA-NeXT's do.
FEATURES = np.array([0, 1, 2, 4, ~0, 3, 5, ~0])


def next_token(context):
    return zlib.crc32(bytes(context)) % 12


def seen_by_the_model(request, token_ids):
    """A feature stands in as a token of its own: its tile's one pixel, plus its place in the tile."""
    tokens = list(token_ids)
    for image in request.images:
        for position, feature in zip(image.positions, image.features, strict=True):
            tile, place = divmod(feature, TILE_FEATURES)
            tokens[position] = SEPARATOR if feature < 0 else image.tiles[tile] + place
    return tokens


def run_alone(request):
    tokens = seen_by_the_model(request, request.prompt)
    while True:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids or len(tokens) == len(request.prompt) + request.max_tokens:
            return tokens[len(request.prompt) :]


def make_request(number, prompt, max_tokens, *, stops=False, scored=False, priority=0):
    params = SamplingParams(prompt_logprobs=0 if scored else None)
    token_ids = []
    images = []
    for item in prompt:
        if isinstance(item, str):
            tiles = [30 + 10 * "abc".index(item) + TILE_FEATURES * tile for tile in range(3)]
            images.append(PromptImage(item.encode(), tiles, len(token_ids) + np.arange(len(FEATURES)), FEATURES))
        token_ids += [IMAGE] * len(FEATURES) if isinstance(item, str) else [item]
    stop_ids = frozenset([STOP] if stops else [])
    return TokenRequest(number, token_ids, params, 0, max_tokens, stop_ids, images=tuple(images), priority=priority)


class Simulation:
    """Plans each step before reading the one before, as the engine does."""

    def __init__(self, capacity, prefix_caching=True, guessing=False):
        self.guessing = guessing and capacity.stages == 1
        self.capacity = capacity
        fast_path = capacity.stages == 1 and not guessing
        self.scheduler = Scheduler(capacity, prefix_caching=prefix_caching, fast_path=fast_path, policy="priority")
        self.cache = {}
        # By state slot, the tokens that it has seen; and by sequence slot, where a fast-path decode finds its state.
        self.states = {}
        self.state_in_slot = {}
        self.last_tokens = {}
        self.in_flight = collections.deque()
        self.features = {capacity.tile_slots * TILE_FEATURES: SEPARATOR}
        self.tiles_encoded = 0
        self.outputs = {}
        self.scored = {}
        self.finished = set()

    def step(self):
        batch = self.scheduler.schedule(self._drafts())
        decodes = zip(batch.decodes, batch.decode_slots, strict=True)
        batch.chunks[:0] = [self._as_chunk(batch, each, slot) for each, slot in decodes]
        assert batch.tokens == sum(chunk.end - chunk.start for chunk in batch.chunks) <= self.capacity.max_step_tokens
        assert len({chunk.slot for chunk in batch.chunks}) == len(batch.chunks) <= self.capacity.max_sequences
        if batch.chunks:
            self.in_flight.append(self._run(batch))
        is_due = len(self.in_flight) >= (max(self.capacity.stages, 2) if batch.chunks and not self.guessing else 1)
        for sequence, token in self.in_flight.popleft() if is_due else ():
            if not sequence.ended:
                self.outputs.setdefault(sequence.request.id, []).append(token)
                if self.scheduler.record(sequence, token):
                    self.finished.add(sequence.request.id)
        held = {page for sequence in self.scheduler._running.values() for run in sequence.runs for page in run.pages}
        assert len(held) == self.scheduler.load.pages_in_use
        return batch

    def _as_chunk(self, batch, sequence, slot):
        chunk = Chunk(sequence, slot, sequence.computed - 1, sequence.computed, True)
        if not self.capacity.state_slots:
            return chunk
        read, write = batch.new_pages[slot][-2:] if slot in batch.new_pages else [self.state_in_slot[slot]] * 2
        return chunk._replace(states=StateAccess(read, {chunk.end: write}))

    def _update_states(self, chunks, contexts):
        """Rows run in any order, so none may touch a slot that another writes."""
        written = collections.Counter(slot for chunk in chunks for slot in chunk.states.writes.values())
        assert max(written.values()) == 1
        for chunk, context in zip(chunks, contexts, strict=True):
            read, writes = chunk.states
            assert read not in written or read in writes.values()
            assert ([] if read is None else self.states[read]) == context[: chunk.start]
            assert all(chunk.start < length <= chunk.end for length in writes)
            self.states |= {slot: context[:length] for length, slot in writes.items()}
            self.state_in_slot[chunk.slot] = writes[chunk.end]

    def _drafts(self):
        """Each goes wrong at a place of its own, or not at all."""
        running = self.scheduler.running
        drafts = {}
        if self.guessing and all(
            sequence.generated and sequence.computed == sequence.length - 1 for sequence in running
        ):
            for sequence in running:
                tokens = seen_by_the_model(sequence.request, sequence.token_ids)
                room = sequence.final_length
                for _ in range(min(self.capacity.max_step_tokens // len(running), room - sequence.length) - 1):
                    tokens.append(next_token(tokens) + (len(tokens) % 4 == sequence.request.id % 5))
                drafts[sequence] = tokens[sequence.length :]
        return drafts

    def _run(self, batch):
        def entry(run, position):
            assert position // PAGE >= run.first
            return run[position // PAGE], position % PAGE

        whole = {
            slot: tile for image, slots in batch.images.whole for slot, tile in zip(slots, image.tiles, strict=True)
        }
        self.tiles_encoded += len(batch.images.tiles)
        for slot, pixel in (batch.images.tiles | whole).items():
            self.features |= {slot * TILE_FEATURES + place: pixel + place for place in range(TILE_FEATURES)}
        rows = {index: row for indices, rows in batch.images.features for index, row in zip(indices, rows, strict=True)}
        fed = (self.features[rows[index]] if index in rows else None for index in range(batch.tokens))

        contexts = []
        written = []
        for sequence, slot, start, end, _, scored, draft, _ in batch.chunks:
            for image in sequence.request.images if self.capacity.whole_image_tokens else ():
                assert not image.positions[0] < end <= image.positions[-1]
            if self.capacity.short_context:
                assert sequence.is_long == (max(end, len(sequence.token_ids)) > self.capacity.short_context)
            assert all(start <= position < end for position in scored)
            self.scored.setdefault(sequence.request.id, []).extend(scored)
            context = seen_by_the_model(sequence.request, [*sequence.token_ids, *draft])[:end]
            if len(context) < end:
                assert self.capacity.stages == 1
                assert (start, end) == (len(context), len(context) + 1)
                context.append(self.last_tokens[slot])
            contexts.append(context)
            for position in range(start, end):
                assert next(fed) == (context[position] if context[position] > IMAGE else None)
                for group, run in enumerate(sequence.runs):
                    self.cache[entry(run, position)] = group, sequence.is_long, context[: position + 1]
                    written.append(entry(run, position))
        assert len(set(written)) == len(written)
        if self.capacity.state_slots:
            self._update_states(batch.chunks, contexts)

        sampled = []
        for chunk, context in zip(batch.chunks, contexts, strict=True):
            for group, (run, window) in enumerate(zip(chunk.sequence.runs, self.capacity.windows, strict=True)):
                for position in range(max(chunk.start - window + 1, 0) if window else 0, chunk.end):
                    assert self.cache[entry(run, position)] == (group, chunk.sequence.is_long, context[: position + 1])
            for end in range(chunk.end - len(chunk.draft), chunk.end + 1) if chunk.samples else ():
                self.last_tokens[chunk.slot] = next_token(context[:end])
                sampled.append((chunk.sequence, self.last_tokens[chunk.slot]))
                if context[end : end + 1] != [self.last_tokens[chunk.slot]]:
                    break
        return sampled

    def drain(self):
        for _ in range(5000):
            if not self.scheduler:
                return
            self.step()
        raise AssertionError("a request never ended")


arrivals = st.tuples(
    # Two symbols in runs of two, so that prompts often share pages.
    st.lists(st.sampled_from([[1, 1], [1, 2], [1]] * 2 + [["a"], ["b"], ["c"]]), min_size=1, max_size=10).map(
        lambda runs: [item for run in runs for item in run]
    ),
    st.integers(1, 20),
    st.fixed_dictionaries(
        {"stops": st.booleans(), "scored": st.booleans(), "priority": st.sampled_from([0, 0, 0, -1, 1])}
    ),
    # Steps to run before the next arrival, and how many arrivals back a request is aborted.
    st.integers(0, 3),
    st.none() | st.none() | st.integers(0, 4),
)


@st.composite
def capacities(draw):
    windows = draw(st.sampled_from([(None,), (None,), (5,), (1,), (8, None), (None, 6, 6)]))
    pages = len(windows) * draw(st.integers(6, 16))
    slots = draw(st.integers(1, 6))
    tokens = slots + draw(st.integers(0, 12))
    tiles = draw(st.integers(1, 4))
    capacity = Capacity(
        pages, PAGE, 0, slots, tokens, windows, TILE_FEATURES, tiles, stages=draw(st.sampled_from([1, 1, 2, 3]))
    )
    by_model = [
        {},
        {"state_slots": slots + draw(st.integers(1, 8))},
        {"state_slots": slots + draw(st.integers(1, 8)), "whole_image_tiles": 3, "max_step_tiles": 2 + tiles},
        {
            "whole_image_tokens": len(FEATURES),
            "max_step_tokens": tokens + len(FEATURES),
            "whole_image_tiles": 3,
            "max_step_tiles": 2 + tiles,
        },
        {"short_context": draw(st.integers(3, 20))},
    ]
    capacity = dataclasses.replace(capacity, **draw(st.sampled_from(by_model)))
    return dataclasses.replace(capacity, max_model_len=capacity.longest_sequence(100))


@settings(max_examples=700, derandomize=True, deadline=None, database=None)
@given(st.lists(arrivals, max_size=14), capacities(), st.booleans(), st.sampled_from([False, False, True]))
def test_every_request_ends_as_it_would_alone_and_no_page_leaks(arriving, capacity, prefix_caching, guessing):
    simulation = Simulation(capacity, prefix_caching, guessing)
    requests = []
    aborted = set()
    for number, (prompt, max_tokens, options, steps, abort) in enumerate(arriving):
        while (room := capacity.max_model_len - len(make_request(number, prompt, 1).prompt)) < 1:
            prompt = prompt[:-1]
        requests.append(make_request(number, prompt, min(max_tokens, room), **options))
        simulation.scheduler.add(requests[-1], group=number // 4)
        for _ in range(steps):
            simulation.step()
        if abort is not None:
            simulation.scheduler.remove(number - abort)
            aborted.add(number - abort)
    simulation.drain()

    assert simulation.scheduler.load.pages_in_use == 0
    if states := simulation.scheduler._states:
        states.begin_step()
        assert states._pool.used_count == 0
    for request in requests:
        output = simulation.outputs.get(request.id, [])
        expected = run_alone(request)
        assert output == expected[: len(output)]
        if request.id not in aborted:
            assert output == expected
            assert request.id in simulation.finished
            wanted = len(request.prompt) - 1 if request.params.prompt_logprobs is not None else 0
            assert simulation.scored[request.id] == list(range(wanted))


def test_a_newcomer_does_not_wait_for_the_drafts_to_end():
    simulation = Simulation(Capacity(32, PAGE, 64, 4, 8), guessing=True)
    simulation.scheduler.add(make_request(0, [1, 2], 60))
    assert [bool(simulation.step().draft_tokens) for _ in range(3)] == [False, True, True]
    simulation.scheduler.add(make_request(1, [3], 1))
    simulation.step()
    assert simulation.finished == {1}
    assert simulation.step().draft_tokens


def test_decodes_ride_along_with_a_long_prompt():
    simulation = Simulation(Capacity(32, PAGE, 64, 4, 8))
    simulation.scheduler.add(make_request(0, [1, 2], 20))
    simulation.step()
    simulation.scheduler.add(make_request(1, [3] * 20, 1))
    sizes = [[chunk.end - chunk.start for chunk in simulation.step().chunks] for _ in range(4)]
    assert sizes == [[1, 7], [1, 7], [1, 6], [1]]


def test_a_prompt_is_cut_where_padding_would_cost_more_than_a_step():
    simulation = Simulation(Capacity(256, PAGE, 512, 4, 512, cheap_tokens=8))
    simulation.scheduler.add(make_request(0, [1] * (256 + 100), 1))
    assert [simulation.step().tokens for _ in range(2)] == [256, 100]


ON_GPU = Capacity(1024, PAGE, 1024, 4, 1024, on_gpu=True)


def test_on_a_gpu_a_lone_prompt_is_padded_and_not_cut():
    simulation = Simulation(ON_GPU)
    simulation.scheduler.add(make_request(0, [1] * 520, 1))
    assert simulation.step().tokens == 520


@pytest.mark.parametrize(("length", "steps"), [(520, [512, 10]), (720, [721, 2]), (40, [41, 2]), (900, [768, 134])])
def test_on_a_gpu_a_prompt_beside_a_decode_is_cut_once_if_that_saves_much_padding(length, steps):
    simulation = Simulation(ON_GPU)
    simulation.scheduler.add(make_request(0, [2], 20))
    simulation.step()
    simulation.scheduler.add(make_request(1, [1] * length, 5))
    assert [simulation.step().tokens for _ in steps] == steps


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


def test_a_sliding_group_holds_only_its_window():
    simulation = Simulation(Capacity(64, PAGE, 100, 1, 8, windows=(None, 8)))
    simulation.scheduler.add(make_request(0, [1] * 79, 5))
    while not simulation.outputs:
        simulation.step()
    assert simulation.scheduler.load.pages_in_use == 80 // PAGE + 8 // PAGE


def test_a_prefix_is_reused_though_its_early_sliding_pages_have_been_evicted():
    simulation = Simulation(Capacity(6, PAGE, 100, 1, 4, windows=(8,)))
    for number in range(2):
        simulation.scheduler.add(make_request(number, [*range(1, 12)] * 6, 1))
        (chunk,) = simulation.step().chunks
        simulation.drain()
    assert chunk.start == 64


def test_a_tile_is_encoded_once_however_its_image_is_cut_or_repeated():
    simulation = Simulation(Capacity(32, PAGE, 64, 2, 3, tile_features=TILE_FEATURES, max_step_tiles=3))
    for number, prompt in enumerate([[1, "a", "b"], [2, "b", "a"]]):
        simulation.scheduler.add(make_request(number, prompt, 1))
    simulation.drain()
    assert simulation.tiles_encoded == 2 * 3


def test_a_pipeline_has_an_equal_batch_in_flight_for_each_stage():
    simulation = Simulation(Capacity(64, PAGE, 64, 6, 32, stages=3))
    for number in range(6):
        simulation.scheduler.add(make_request(number, [number + 1], 20))
    batches = [[chunk.sequence.request.id for chunk in simulation.step().chunks] for _ in range(10)]
    assert sorted(batches[-3:]) == [[0, 1], [2, 3], [4, 5]]
