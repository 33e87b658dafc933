"""Continuous batching: which sequences run in each step, and which give way when slots or pages run out."""

import itertools
from collections.abc import Collection, Mapping

from meshserve.helpers import cdiv
from meshserve.serving.engine.scheduler.adapter_slots import AdapterSlots
from meshserve.serving.engine.scheduler.budget import TokenBudget
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import Chunk, SchedulerOutput
from meshserve.serving.engine.scheduler.page_pool import PagePool
from meshserve.serving.engine.scheduler.page_tables import KVConnector, PageTables
from meshserve.serving.engine.scheduler.policy import POLICIES
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.engine.scheduler.tile_cache import TileCache
from meshserve.serving.protocol.engine_messages import EngineLoad, TokenRequest

_MOST_PREEMPTORS_A_STEP = 8
# Short prompts take the pages that a long one is waiting for, and could otherwise keep it waiting for good.
_MOST_BATCHES_PASSING = 16


class Scheduler:
    """Chooses each step's batch, while the step before is still running.

    Pages and slots are reused as soon as they are given up: a step in flight may still write to them, but every later
    step runs after it.

    With `fast_path`, a decode that wants only a token back is scheduled as just its slot. That needs the devices to
    keep each slot's last token, which they do without speculation or pipeline stages.
    """

    def __init__(
        self,
        capacity: Capacity,
        *,
        prefix_caching: bool,
        fast_path: bool = False,
        policy: str = "fcfs",
        connector: KVConnector | None = None,
    ) -> None:
        self._capacity = capacity
        self._fast_path = fast_path
        self._adapters = AdapterSlots(capacity.adapter_slots)
        self._pages = PageTables(capacity, prefix_caching=prefix_caching, connector=connector)
        self._states = self._pages.states
        self._tiles = TileCache(capacity)
        self._policy = POLICIES[policy](capacity.max_sequences)
        self._budget = TokenBudget(capacity, self._policy)
        self._free_slots = list(reversed(range(capacity.max_sequences)))
        # Both by request id. The policy has the order of the first. The second is by priority, oldest first.
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}
        # The first that the last step refused for want of pages.
        self._short_of_pages: Sequence | None = None
        # Totals since the start.
        self._preemptions = 0
        self._steps = 0
        self._drafts = 0
        self._draft_tokens = 0
        self._accepted_tokens = 0
        self._accepted_by_position = (0,) * capacity.max_draft_tokens

    @property
    def load(self) -> EngineLoad:
        return EngineLoad(
            len(self._running),
            len(self._waiting),
            self._pages.pool.used_count,
            self._preemptions,
            self._steps,
            self._drafts,
            self._draft_tokens,
            self._accepted_tokens,
            self._pages.loaded_pages * self._capacity.page_size // len(self._capacity.windows),
            self._accepted_by_position,
        )

    @property
    def pool(self) -> PagePool:
        return self._pages.pool

    @property
    def running(self) -> Collection[Sequence]:
        return self._running.values()

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    def add(self, request: TokenRequest, group: int | None = None) -> Sequence:
        """Queues a sample. Those that one client sent together have the same `group`."""
        # A request for no tokens is given one, which marks the end of its prompt.
        final_length = len(request.prompt) + max(request.max_tokens, 1)
        sequence = Sequence(request, request.prompt, final_length, request.id if group is None else group)
        if request.generated:
            sequence.token_ids = request.prompt + request.generated
            # The client has had both of these.
            sequence.cached_tokens = 0
            sequence.logprobs_scheduled = len(request.prompt)
        self._waiting[request.id] = sequence
        self._policy.push(sequence, to_front=request.generated is not None)
        return sequence

    def remove(self, request_id: int) -> None:
        if sequence := self._running.pop(request_id, None):
            self._release(sequence)
        elif sequence := self._waiting.pop(request_id, None):
            self._policy.remove(sequence)
        if sequence:
            sequence.ended = True

    def schedule(self, drafts: Mapping[Sequence, list[int]] = {}) -> SchedulerOutput:
        """Chooses the next batch. One that has draft tokens must be recorded before another is scheduled."""
        batch = SchedulerOutput()
        if self._states:
            self._states.begin_step()
        if self._waiting and (not self._free_slots or self._short_of_pages):
            self._make_way()
        microbatch = cdiv(len(self._running), self._capacity.stages)
        running = list(self._running.values())
        for number, sequence in enumerate(running, 1):
            if sequence.slot is None:
                continue
            if sequence.computed < sequence.fast_path_until or (
                sequence.fast_path_until and self._start_page(batch, sequence)
            ):
                sequence.computed += 1
                sequence.in_flight += 1
                batch.decodes.append(sequence)
                batch.decode_slots.append(sequence.slot)
                batch.tokens += 1
            else:
                self._continue(batch, sequence, microbatch, running, number)
        self._admit_waiting(batch)
        for token_indices, _ in batch.images.features:
            # The fast-path decodes come before all chunks, though some were scheduled later.
            token_indices += len(batch.decodes)
        # A new request goes before draft tokens, or a run of accepted ones would keep it waiting.
        if drafts and not batch.admitted:
            batch.chunks = [self._with_draft(batch, chunk, drafts.get(chunk.sequence, [])) for chunk in batch.chunks]
        self._steps += bool(batch.tokens)
        return batch

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Gives a running sequence pages up to this position, if there are free ones."""
        return end <= self._capacity.max_model_len and self._pages.reserve(sequence, end)

    def count_accepted(self, tokens: int) -> None:
        """Counts a draft of which so many tokens were accepted."""
        counts = enumerate(self._accepted_by_position)
        self._accepted_by_position = tuple(count + (position < tokens) for position, count in counts)

    def reset_caches(self) -> None:
        """Drops all cached KV pages and image features, and preempts running sequences. No step may be in flight."""
        while self._running:
            self._preempt_last()
        self._pages.forget()
        self._tiles = TileCache(self._capacity)

    def record(self, sequence: Sequence, token_id: int) -> str | None:
        """Takes in a sampled token. Returns why the sequence has finished, if it has."""
        sequence.token_ids.append(token_id)
        if sequence.in_flight:
            sequence.in_flight -= 1
        else:
            # A further token from the same step: the draft token before it was accepted, and so is in the cache.
            sequence.computed += 1
            self._accepted_tokens += 1
        is_last = token_id in sequence.request.stop_token_ids or len(sequence.token_ids) >= sequence.final_length
        return self._finish(sequence) if is_last else None

    def record_decodes(
        self, decodes: list[Sequence], token_ids: list[int], unfinished: dict[int, int]
    ) -> list[tuple[Sequence, str]]:
        """`record` for fast-path decodes. Returns the finished ones, and adds the others' tokens by request id."""
        finished = []
        for sequence, token_id in zip(decodes, token_ids, strict=True):
            if sequence.ended:
                continue
            request = sequence.request
            sequence.token_ids.append(token_id)
            sequence.in_flight -= 1
            if token_id in request.stop_token_ids or len(sequence.token_ids) >= sequence.final_length:
                finished.append((sequence, self._finish(sequence)))
            else:
                unfinished[request.id] = token_id
        return finished

    def _finish(self, sequence: Sequence) -> str:
        self.remove(sequence.request.id)
        return "stop" if sequence.token_ids[-1] in sequence.request.stop_token_ids else "length"

    def _start_page(self, batch: SchedulerOutput, sequence: Sequence) -> bool:
        """Lets fast-path decodes go on into a new page. False if there is none free, or no token is left to sample."""
        assert sequence.slot is not None
        start = sequence.computed
        limit = self._fast_path_limit(sequence)
        if start >= limit or not self._pages.extend(sequence, start + 1):
            return False
        self._pages.publish(sequence)
        sequence.fast_path_until = min(start + self._capacity.page_size, limit)
        batch.new_pages[sequence.slot] = [run.pages[-1] for run in sequence.runs]
        if self._states:
            read, writes = self._states.advance(sequence, start + 1)
            assert read is not None
            batch.new_pages[sequence.slot] += read, writes[start + 1]
        return True

    def _fast_path_limit(self, sequence: Sequence) -> int:
        return min(sequence.final_length - 1, self._rope_limit(sequence))

    def _rope_limit(self, sequence: Sequence) -> int:
        """The length up to which the sequence's cached keys hold."""
        short_context = self._capacity.short_context
        return short_context if short_context and not sequence.is_long else self._capacity.max_model_len

    def _continue(
        self, batch: SchedulerOutput, sequence: Sequence, microbatch: int, running: list[Sequence], first_later: int
    ) -> None:
        """Adds a running sequence's next chunk, if it can have one. It leaves a token for each later sequence."""
        assert sequence.slot is not None
        request = sequence.request
        page_size = self._capacity.page_size
        start = sequence.computed
        length = sequence.length
        if length >= sequence.final_length:
            return
        if length > self._rope_limit(sequence):
            # It is computed again with longrope's other frequencies.
            self._preempt(sequence)
            return
        # A token must come back from the last stage before it can enter the first, so decodes go in microbatches.
        if self._capacity.stages > 1 and start >= length - 1 and (sequence.in_flight or batch.sequences >= microbatch):
            return
        is_decode = start == length - 1 >= len(request.prompt)
        if is_decode and start > len(request.prompt) and start % page_size:
            # Within a page there are no pages to take, give back or publish.
            states = self._states.advance(sequence, length) if self._states else None
            batch.chunks.append(Chunk(sequence, sequence.slot, start, length, True, states=states))
            batch.tokens += 1
            sequence.computed = length
            sequence.in_flight += 1
        else:
            end = length if start == length - 1 else self._chunk_end(batch, sequence, running[first_later:])
            if not self._make_room(sequence, end):
                return
            self._add_chunk(batch, sequence, end)
        if is_decode and self._fast_path and request.params.logprobs is None and not request.constraints:
            sequence.fast_path_until = min(cdiv(length, page_size) * page_size, self._fast_path_limit(sequence))

    def _add_chunk(self, batch: SchedulerOutput, sequence: Sequence, end: int) -> Chunk:
        assert sequence.slot is not None
        request = sequence.request
        start = sequence.computed
        if request.images and start < len(request.prompt):
            end = self._tiles.take(batch.images, request.images, range(start, end), batch.tokens - len(batch.decodes))
        logprob_positions = range(sequence.logprobs_scheduled, min(end, sequence.pending_logprob_positions.stop))
        states = self._states.advance(sequence, end) if self._states else None
        chunk = Chunk(sequence, sequence.slot, start, end, end == sequence.length, logprob_positions, states=states)
        sequence.computed = end
        sequence.logprobs_scheduled += len(logprob_positions)
        sequence.in_flight += chunk.samples
        self._pages.publish(sequence)
        batch.chunks.append(chunk)
        batch.tokens += end - start
        if not chunk.samples:
            batch.partway.append(chunk)
        return chunk

    def _with_draft(self, batch: SchedulerOutput, chunk: Chunk, draft: list[int]) -> Chunk:
        """Appends draft tokens to a chunk, if there are free pages for them. They never cause a preemption."""
        draft = draft[: self._rope_limit(chunk.sequence) - chunk.end]
        if not (draft and chunk.samples and self._pages.reserve(chunk.sequence, chunk.end + len(draft))):
            return chunk
        if self._states and chunk.states:
            if not (states := self._states.with_draft(chunk.sequence, chunk.states, len(draft))):
                return chunk
            chunk = chunk._replace(states=states)
        batch.tokens += len(draft)
        batch.draft_tokens += len(draft)
        self._drafts += 1
        self._draft_tokens += len(draft)
        return chunk._replace(end=chunk.end + len(draft), draft=tuple(draft))

    def _chunk_end(self, batch: SchedulerOutput, sequence: Sequence, later: list[Sequence]) -> int:
        limit = self._budget.limit(batch, sequence, later, len(self._free_slots))
        is_last = not (later or (self._waiting and self._free_slots))
        return self._budget.chunk_end(batch, sequence, limit, is_last=is_last)

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Finds pages for the sequence's next chunk. False if it has been preempted for want of them."""
        while sequence.slot is not None and not self._pages.extend(sequence, end):
            self._preempt_last()
        return sequence.slot is not None

    def _make_way(self) -> None:
        """Preempts the sequences that must give their slots or pages to waiting ones which this step could start."""
        step_tokens = self._capacity.max_step_tokens
        ahead = [(each, each.tokens_left) for each in self._running.values() if each.tokens_left > step_tokens]
        slots_wanted = 0
        for sequence in list(itertools.islice(self._policy.candidates(), _MOST_PREEMPTORS_A_STEP)):
            can_start = not sequence.in_flight and self._adapters.has_room(sequence.request.adapter)
            if not (can_start and self._may_pass_all(sequence, ahead)):
                continue
            slots_wanted += 1
            while slots_wanted > len(self._free_slots) or (
                sequence is self._short_of_pages and not self._pages.fits(sequence, len(self._running))
            ):
                if not (victim := self._policy.victim(self._running.values(), sequence)):
                    return
                self._preempt(victim)
            if sequence.tokens_left > step_tokens:
                ahead.append((sequence, sequence.tokens_left))

    def _admit_waiting(self, batch: SchedulerOutput) -> None:
        self._short_of_pages = None
        while self._waiting and self._free_slots and batch.tokens < self._capacity.max_step_tokens:
            if not (sequence := self._next_in_line(batch)):
                return
            blocked = self._short_of_pages
            if self._admit(batch, sequence):
                if blocked:
                    blocked.overtaken += 1
            elif not sequence.is_loading and self._short_of_pages is blocked:
                return

    def _next_in_line(self, batch: SchedulerOutput) -> Sequence | None:
        """The sequence to admit next. A limited number may pass one that is waiting for pages or an adapter slot."""
        slots = self._capacity.max_sequences
        ahead = [(chunk.sequence, chunk.sequence.length - chunk.start) for chunk in batch.partway]
        if blocked := self._short_of_pages:
            if blocked.overtaken >= _MOST_BATCHES_PASSING * slots:
                return None
            ahead.append((blocked, blocked.tokens_left))

        def may_run(sequence: Sequence) -> bool:
            # One that is over its share may just have been preempted for those very pages.
            return self._may_pass_all(sequence, ahead) and (not blocked or self._policy.is_under_share(sequence))

        first = next(filter(may_run, self._policy.candidates()), None)
        if not first or self._adapters.has_room(first.request.adapter):
            return first
        near = filter(may_run, self._policy.near_front()) if first.overtaken < slots else ()
        other = next((sequence for sequence in near if self._adapters.has_room(sequence.request.adapter)), None)
        first.overtaken += other is not None
        return other

    def _may_pass_all(self, sequence: Sequence, ahead: list[tuple[Sequence, int]]) -> bool:
        """`ahead` has unfinished prompts, each with the tokens that it had left."""
        return all(self._budget.may_pass(sequence, *other) for other in ahead)

    def _admit(self, batch: SchedulerOutput, sequence: Sequence) -> bool:
        """Gives a waiting sequence a slot and its first chunk. False if it must go on waiting."""
        if sequence.in_flight or sequence.length >= sequence.final_length:
            # It was just preempted, and cannot be recomputed before its last token is known, or needs no more.
            return False
        if self._capacity.whole_prompts and batch.tokens + sequence.length > self._capacity.max_step_tokens:
            return False
        holds_image = batch.tokens + self._capacity.whole_image_tokens <= self._capacity.max_step_tokens
        if sequence.request.images and not (holds_image and self._tiles.has_room(batch.images)):
            return False
        if sequence.length > self._rope_limit(sequence):
            sequence.is_long = True
            sequence.page_keys = []
        if not self._pages.open(sequence, others=len(self._running)):
            if not (sequence.is_loading or self._short_of_pages):
                self._short_of_pages = sequence
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            # Copied only now, so that a thousand waiting samples of a long prompt share one list.
            sequence.token_ids = list(sequence.token_ids)
        sequence.slot = self._free_slots.pop()
        sequence.adapter_slot = self._adapters.take(sequence.request.adapter, batch.adapters)
        self._start_running(sequence)
        end = self._chunk_end(batch, sequence, [])
        self._pages.extend(sequence, end)
        batch.admitted.append(self._add_chunk(batch, sequence, end))
        return True

    def _start_running(self, sequence: Sequence) -> None:
        priority = self._policy.priority
        last = next(reversed(self._running.values()), sequence)
        self._policy.remove(sequence)
        self._policy.count_running(sequence, 1)
        self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)
        if priority(sequence) < priority(last):
            self._running = dict(sorted(self._running.items(), key=lambda item: priority(item[1])))

    def _preempt_last(self) -> None:
        self._preempt(next(reversed(self._running.values())))

    def _preempt(self, sequence: Sequence) -> None:
        self._release(self._running.pop(sequence.request.id))
        self._waiting[sequence.request.id] = sequence
        self._policy.push(sequence, to_front=True)
        self._preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._pages.close(sequence)
        self._adapters.release(sequence.request.adapter)
        self._policy.count_running(sequence, -1)
        self._free_slots.append(sequence.slot)
        sequence.slot = None
        sequence.fast_path_until = 0
