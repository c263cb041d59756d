"""Continuous batching with chunked prefill, and a model of how long each step takes. It reads no clock."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warmroute.engines.sim.blocks import BlockCache, BlockTable


@dataclass(frozen=True)
class StepTime:
    """The defaults estimate an 8B model on an H100. They are not a measurement."""

    base_s: float = 6e-3
    per_prefill_token_s: float = 33e-6
    per_held_token_s: float = 43e-9


class Job:
    def __init__(
        self, prompt_ids: Sequence[int], salt: str | None, next_token: Callable[[Sequence[int]], tuple[int, bool]]
    ) -> None:
        """`next_token` maps the context to a token, and to whether that is the last one."""
        self.token_ids = list(prompt_ids)
        self.table = BlockTable(salt)
        self.next_token = next_token
        self.computed_tokens = 0
        # The hit when it first ran: what it finds again after a preemption does not count.
        self.cached_tokens: int | None = None
        self.is_done = False


@dataclass(frozen=True)
class Batch:
    # How many tokens each job computes.
    chunks: dict[Job, int]
    duration_s: float


class Scheduler:
    def __init__(self, cache: BlockCache, *, max_running: int, max_batch_tokens: int, step_time: StepTime) -> None:
        self._cache = cache
        self._max_running = max_running
        self._max_batch_tokens = max_batch_tokens
        self._step_time = step_time
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def end(self, job: Job) -> None:
        if not job.is_done:
            job.is_done = True
            (self._running if job in self._running else self._waiting).remove(job)
            self._cache.release(job.table)

    def plan(self) -> Batch:
        """The next step. Give it to `complete` once its time has passed."""
        if not self._make_room_to_decode():
            self._admit()
        budget = self._max_batch_tokens
        chunks = {}
        for job in self._running:
            if chunk := min(budget, len(job.token_ids) - job.computed_tokens):
                chunks[job] = chunk
                budget -= chunk
        time = self._step_time
        prefill_s = time.per_prefill_token_s * sum(chunk for chunk in chunks.values() if chunk > 1)
        attention_s = time.per_held_token_s * sum(job.computed_tokens for job in chunks)
        return Batch(chunks, time.base_s + prefill_s + attention_s)

    def complete(self, batch: Batch) -> list[Job]:
        """The jobs that gained a token."""
        advanced = []
        for job, chunk in batch.chunks.items():
            if job.is_done:
                continue
            job.computed_tokens += chunk
            self._cache.commit(job.table, job.token_ids, job.computed_tokens)
            if job.computed_tokens == len(job.token_ids):
                token, is_last = job.next_token(job.token_ids)
                job.token_ids.append(token)
                advanced.append(job)
                if is_last:
                    self.end(job)
        return advanced

    def _make_room_to_decode(self) -> bool:
        """As in vLLM, the newest job gives up its blocks and starts again later. Returns whether any had to."""
        before = len(self._running)
        position = 0
        while position < len(self._running):
            job = self._running[position]
            if self._cache.grow(job.table, len(job.token_ids)):
                position += 1
            else:
                newest = self._running.pop()
                self._cache.release(newest.table)
                self._waiting.appendleft(newest)
        return len(self._running) < before

    def _admit(self) -> None:
        budget = self._max_batch_tokens - sum(len(job.token_ids) - job.computed_tokens for job in self._running)
        while self._waiting and budget > 0 and len(self._running) < self._max_running:
            job = self._waiting[0]
            cached = self._cache.admit(job.table, job.token_ids)
            if cached is None:
                return
            self._running.append(self._waiting.popleft())
            job.computed_tokens = cached
            if job.cached_tokens is None:
                job.cached_tokens = cached
            budget -= len(job.token_ids) - cached
