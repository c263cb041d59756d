"""One client call, from its arrival to its end, whichever API it came through.

An API adapter opens a `RequestContext`, and calls `authenticate`, `select_model` and `generate` or `pool` in that
order. It then reads the output, and in every case ends with `finish`.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from urllib.parse import quote

from msgspec.structs import replace

from warmroute.frontend.auth import ANONYMOUS
from warmroute.frontend.frontend import Frontend
from warmroute.frontend.isolation import BYTES_PER_LOGPROB, QUICK_TOKENIZER_BYTES, run_sized
from warmroute.frontend.models import ServedModel, WorkerGroup
from warmroute.frontend.preprocess.encoder import PromptEncoder
from warmroute.frontend.preprocess.input import GenerationInput
from warmroute.frontend.preprocess.pooling import PoolingInput, prepare_parts
from warmroute.frontend.preprocess.prompts import PreparedPrompt, prepare_prompts
from warmroute.frontend.recorder import RequestRecorder, hashed_prompts
from warmroute.frontend.settings import MAX_REQUEST_ID_CHARS
from warmroute.observability.incidents import Incident, report_exception
from warmroute.observability.metrics import ModelMetrics
from warmroute.protocol.adapters import AdapterSource
from warmroute.protocol.errors import CLIENT_LEFT, HTTP_STATUSES, ErrorCode, RequestError
from warmroute.protocol.gateway import Forwarded, Receipt
from warmroute.routing.workers import WorkerState
from warmroute.scheduling.queue import QueueFullError
from warmroute.scheduling.recovery import SupersededError, WorkersFailedError, blame_workers
from warmroute.scheduling.sequence import OutputChunk, SequenceState

# A stream whose client keeps up holds no more logprobs than this, and is not ended for what others hold.
_FEW_LOGPROBS = 512
_VISIBLE_ASCII = bytes(range(32, 127))
_NO_HEADERS: Mapping[str, str] = MappingProxyType({})
_Prepare = Callable[[WorkerGroup], list[PreparedPrompt]]


@dataclass(frozen=True)
class Usage:
    """The token counts of a request. None means that the engine does not say, or that the caller may not know."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _NoWorkerError(RequestError):
    """The model has no worker, and the request's gateway would rather try another than wait."""


class RequestContext:
    """Tracks one client request. It owns the request's identity, its memory, its sequences and its outcome."""

    # These are known once `generate` has tokenized the request.
    group: WorkerGroup
    prompts: list[PreparedPrompt]

    def __init__(
        self, frontend: Frontend, route: str, given_id: str | None = None, headers: Mapping[str, str] = _NO_HEADERS
    ) -> None:
        """`headers` can name the client's trace and its session."""
        self.id = choose_request_id(given_id)
        self.route = route
        self.arrived_at = self.admitted_at = time.monotonic()
        self.caller = ANONYMOUS
        self.caller_id, self.team, self.weight = ANONYMOUS.id, ANONYMOUS.team, ANONYMOUS.weight
        # What a gateway says of the request, if it has come through one.
        self.forwarded: Forwarded | None = None
        self.memory = frontend.memory.reservation(self.caller_id)
        self.body_bytes = 0
        # The LoRA adapter that the client has named in place of the model.
        self.adapter: AdapterSource | None = None
        self.choices, self.priority, self.is_streamed = 1, 0, False
        # Each prompt's choices in turn.
        self.sequences: list[SequenceState] = []
        self.error: RequestError | None = None
        self._recorder = RequestRecorder(route, headers, self.arrived_at)
        self.trace_headers = self._recorder.trace.headers
        self._frontend = frontend
        self._has_given_id = bool(given_id)
        self._model: ServedModel | None = None
        self._began_in_earlier_group = False
        self._changed = asyncio.Event()
        # Ends the wait for a first worker, or for the tokenizer, if the request fails meanwhile.
        self._interruption: asyncio.Timeout | None = None
        self._held_logprobs: dict[SequenceState, int] = {}
        self._held_logprobs_total = 0

    @property
    def model(self) -> ServedModel:
        assert self._model is not None, "select_model comes first"
        return self._model

    @property
    def shown_model(self) -> str:
        """The name that the answer has."""
        if self.forwarded:
            return self.forwarded.shown_model
        return self.adapter.name if self.adapter else self.model.name

    @property
    def has_begun(self) -> bool:
        return self._began_in_earlier_group or any(sequence.has_begun for sequence in self.sequences)

    @property
    def first_worker_id(self) -> str | None:
        return next((each.first_worker_id for each in self.sequences if each.first_worker_id), None)

    def authenticate(self, authorization: str, peer: str, headers: Mapping[str, str] = _NO_HEADERS) -> None:
        """Checks the API key. Call this before any memory is reserved, since that counts against the caller."""
        self.forwarded = self._frontend.api_keys.forwarded(headers)
        self.caller = self._frontend.api_keys.check(authorization, peer, self.forwarded)
        self.caller_id, self.team, self.weight = self.caller.id, self.caller.team, self.caller.weight
        self.memory = self._frontend.memory.reservation(self.caller_id)

    def note_body(self, body_bytes: int) -> None:
        self.body_bytes = body_bytes

    def adopt_id(self, given_id: str | None) -> None:
        """Takes the id from the request's body, unless a header has brought one."""
        if given_id and not self._has_given_id:
            self.id = choose_request_id(given_id)

    def select_model(self, name: str | None) -> ServedModel:
        if self.forwarded:
            name = self.forwarded.model or self._frontend.current_model
        self._model, self.adapter = self._frontend.find_model(name)
        return self._model

    async def find_encoder(self) -> PromptEncoder:
        """For a request that needs a tokenizer and no engine. If none is known it waits, and so wakes a worker."""
        if groups := self.model.groups:
            return next(reversed(groups.values())).encoder
        self._admit()
        async with self._waiting_untokenized():
            group, _ = await self.model.choose_group()
        self.model.release(self)
        return group.encoder

    async def generate(self, generation: GenerationInput) -> None:
        """Queues the request, and returns at its first output. An answer that is not streamed is then complete.

        The client has been sent nothing until then, so after some errors the request is tokenized and queued again.
        """
        self.choices, self.priority = len(generation.prompts) * generation.n, generation.priority
        self.is_streamed = generation.is_streamed
        self._recorder.note_generation(self.model.name, generation)
        await self._run(
            lambda group: prepare_prompts(generation, group.encoder, self.caller, takes_seeds=group.takes_seeds)
        )

    async def pool(self, pooling: PoolingInput) -> list[bytes]:
        """Returns each input's vector or score. All come from one group of workers, and so from the same weights."""
        self.choices, self.priority = len(pooling.parts), pooling.priority
        self._recorder.note_pooling(self.model.name, pooling.task)
        await self._run(lambda group: prepare_parts(pooling, group.encoder, self.caller))
        return [each for chunk in self.read_output() if chunk.details for each in chunk.details.pooled or ()]

    async def stream_output(self) -> AsyncIterator[list[OutputChunk]]:
        """Yields whatever is new, until every choice has finished. The text that precedes a failure comes before it."""
        unfinished = len(self.sequences)
        while unfinished:
            if ready := [sequence for sequence in self.sequences if sequence.has_output]:
                chunks = [sequence.read_output() for sequence in ready]
                for sequence in ready:
                    self._count_logprobs(sequence)
                unfinished -= sum(chunk.finish_reason is not None for chunk in chunks)
                yield chunks
            elif self.error:
                raise self.error
            else:
                await self._next_change()
        if self.error:
            raise self.error

    def read_output(self) -> list[OutputChunk]:
        """Returns one chunk for each choice, with all that is unread. Its logprobs hold memory until `finish`."""
        return [sequence.read_output() for sequence in self.sequences]

    def echo(self, index: int) -> str:
        """Returns the text with which that choice's answer opens."""
        return self.prompts[index * len(self.prompts) // self.choices].echo

    def usage(self) -> Usage:
        if not self.sequences:
            return Usage(0, 0)
        firsts = self._first_choices()
        may_see_hits = self.caller.may_see_hits(self.group.encoder.card)
        return Usage(
            prompt_tokens=sum(sequence.token_counts[0] for sequence in firsts),
            completion_tokens=sum(sequence.token_counts[1] for sequence in self.sequences),
            cached_tokens=_known_sum(sequence.cached_tokens for sequence in firsts) if may_see_hits else None,
            reasoning_tokens=_known_sum(sequence.reasoning_tokens for sequence in self.sequences),
        )

    def receipt(self) -> Receipt:
        """Tells a gateway what the request has used so far. One that has never had a worker has used nothing."""
        usage = self.usage() if self.has_begun else Usage(0, 0)
        cached_tokens = sum(sequence.cached_tokens or 0 for sequence in self._first_choices())
        error, would_wait = self.error.code.value if self.error else "", isinstance(self.error, _NoWorkerError)
        return Receipt(usage.prompt_tokens, cached_tokens, usage.completion_tokens, error, would_wait)

    def note_output(self, sequence: SequenceState) -> None:
        """Wakes the request's task if the sequence has something to send."""
        if sequence.has_output:
            self._changed.set()
        try:
            self._count_logprobs(sequence)
        except RequestError as error:
            self.fail(error)

    def cancel(self) -> None:
        """Cancels every sequence that is still queued or running. What they have made can still be read."""
        if self.sequences:
            self.group.cancel(self, has_client_left=self.error is None)

    def fail(self, error: Exception) -> RequestError:
        """Stops the request, and returns what a client may be told. The first error is the request's outcome."""
        if not isinstance(error, RequestError):
            error = report_internal_error(self.id, error)
        if self.error is None:
            self.error = error
            self._changed.set()
            self.cancel()
        if self._interruption:
            self._interruption.reschedule(0)
            self._interruption = None
        if error.code is ErrorCode.ENGINE:
            # The engine's own words can quote a password, or another client's prompt.
            return RequestError(f"the engine failed on request {self.id}: see the worker's log", code=error.code)
        return error

    def finish(self, *, has_client_left: bool = False) -> None:
        """Frees all that the request holds, and counts it. Every request ends here exactly once, whatever the cause."""
        self.cancel()
        self.memory.close()
        now, model = time.monotonic(), self._model
        status = HTTP_STATUSES[self.error.code] if self.error else CLIENT_LEFT if has_client_left else 200
        self._frontend.metrics.note_request(
            model=model.name if model else "", route=self.route, status=status, duration_s=now - self.arrived_at
        )
        if self.has_begun or status != 200:
            # A request that needed no worker, such as for the list of models, is no traffic unless it has failed.
            (model.metrics.traffic if model else self._frontend.metrics.modelless_traffic).note_end(now, status)
        if model:
            model.release(self)
            if self.adapter:
                model.metrics.note_adapter_request(self.adapter.name, status)
            if isinstance(self.error, QueueFullError):
                model.metrics.note_refusal(now)
            if self.has_begun:
                self._count_tokens(model.metrics, now)
        try:
            self._record(status)
        except Exception as error:
            # The answer has been sent, so there is no request left to fail.
            report_internal_error(self.id, error)
        # Both point back here. Without this, the request's body and prompts would stay until a garbage collection.
        self.sequences, self.error, self._held_logprobs = [], None, {}

    async def _run(self, prepare: _Prepare) -> None:
        self.admitted_at = time.monotonic()
        self._admit()
        failed_group: WorkerGroup | None = None
        failed_workers: tuple[WorkerState, ...] = ()
        while True:
            await self._submit(prepare, avoided=failed_group)
            while not self.error and not self._can_begin_response():
                await self._next_change()
            if (error := self.error) is None:
                blame_workers(failed_workers, time.monotonic())
                return
            if isinstance(error, WorkersFailedError) and not failed_group and self.model.has_other_group(self.group):
                # During a rollout, the other group's workers may do better.
                failed_group, failed_workers = self.group, error.failed_workers
                self.model.metrics.retries.inc()
            elif error.param == "seed" and self.sequences[0].token_request.is_seed_picked:
                # The client did not ask for the seed, and an engine that takes none can still sample.
                self.group.note_seed_refused()
            elif not isinstance(error, SupersededError):
                raise error
            self._start_over()

    def _admit(self) -> None:
        # Even a request that is refused below counts as demand, and so wakes a worker.
        self.model.admit(self)
        if self.forwarded and self.forwarded.has_alternative and not self.model.has_workers:
            raise _NoWorkerError(f"{self.shown_model} has no worker yet: try again", code=ErrorCode.UNAVAILABLE)

    def _first_choices(self) -> list[SequenceState]:
        """A prompt counts once, however many choices it has."""
        return self.sequences[:: self.choices // len(self.prompts)] if self.sequences else []

    async def _submit(self, prepare: _Prepare, avoided: WorkerGroup | None) -> None:
        async with self._waiting_untokenized():
            if not self.model.has_workers or (self.adapter and not self.model.adapters.version_of(self.adapter)):
                self._recorder.begin("wake")
            group, version = await self.model.choose_group(avoided, self.adapter)
            self._recorder.begin("tokenize")
            inline_bytes = QUICK_TOKENIZER_BYTES if group.encoder.is_quick else None
            prompts = await run_sized(self.body_bytes, partial(prepare, group), inline_bytes)
        if answer_bytes := sum(prompt.answer_bytes for prompt in prompts):
            self.memory.take(answer_bytes)
        choices = [
            (replace(request, adapter=version) if version else request, prompt.guessed_ids)
            for prompt in prompts
            for request in prompt.choices
        ]
        self.group, self.prompts, self.choices = group, prompts, len(choices)
        self.sequences = [SequenceState(self, index, *choice) for index, choice in enumerate(choices)]
        self._recorder.begin("queue")
        group.submit(self)

    @asynccontextmanager
    async def _waiting_untokenized(self) -> AsyncIterator[None]:
        try:
            with self.model.counting_as_untokenized(self):
                async with asyncio.timeout(None) as self._interruption:
                    yield
        except TimeoutError:
            assert self.error, "only `fail` sets the deadline"
        finally:
            self._interruption = None
        if self.error:
            raise self.error

    def _can_begin_response(self) -> bool:
        outputs = (sequence.has_output for sequence in self.sequences)
        return any(outputs) if self.is_streamed else all(outputs)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _start_over(self) -> None:
        self.memory.give_back(self._held_logprobs_total * BYTES_PER_LOGPROB)
        self._began_in_earlier_group = self.has_begun
        self._recorder.note_run(self.sequences)
        self.sequences, self.error, self._held_logprobs, self._held_logprobs_total = [], None, {}, 0

    def _count_logprobs(self, sequence: SequenceState) -> None:
        """Brings the request's memory in line with the sequence's unread logprobs. Raises if they do not fit."""
        if not (change := sequence.unread_logprobs - self._held_logprobs.get(sequence, 0)):
            return
        total, limit = self._held_logprobs_total + change, self._frontend.settings.held_logprobs
        if change < 0:
            self.memory.give_back(-change * BYTES_PER_LOGPROB)
        elif total > limit:
            message = f"over {limit} logprobs are waiting to be sent: ask for fewer, or read them as a stream"
            raise RequestError(message, param="logprobs")
        else:
            (self.memory.take if total > _FEW_LOGPROBS else self.memory.hold)(change * BYTES_PER_LOGPROB)
        self._held_logprobs[sequence], self._held_logprobs_total = sequence.unread_logprobs, total

    def _record(self, status: int) -> None:
        recorder, log = self._recorder, self._frontend.settings.request_log
        recorder.note_run(self.sequences)
        per_prompt = self.choices // len(self.prompts) if self.sequences else 1
        if found := recorder.note_prompts(self._first_choices()):
            self.model.metrics.note_prompts(*found)
        if recorder.is_wanted(log):
            model = self._model.name if self._model else None
            record = recorder.record(self, model, status, self.error)
            record.adapter = self.adapter.name if self.adapter else None
            if self.sequences:
                usage = self.usage()
                record.prompt_tokens, record.output_tokens = usage.prompt_tokens or None, usage.completion_tokens
                record.reasoning_tokens = usage.reasoning_tokens
            if log == "hashes":
                record.hash_key_id = self._frontend.record_key_id
                record.prompts = hashed_prompts(self.sequences, per_prompt, self._frontend.record_key)
            recorder.publish(record, log)

    def _count_tokens(self, metrics: ModelMetrics, now: float) -> None:
        usage = self.usage()
        metrics.note_tokens(now, usage.prompt_tokens, usage.completion_tokens)
        for sequence in self.sequences:
            metrics.finished[sequence.finish_reason or ("error" if self.error else "abort")].inc()


def header_safe(text: str) -> str:
    return quote(text[:MAX_REQUEST_ID_CHARS], safe=_VISIBLE_ASCII, errors="replace").strip()


def choose_request_id(given: str | None) -> str:
    """Returns an id that is safe in a header and in a log: the client's own, if it has sent one."""
    return (given and header_safe(given)) or os.urandom(16).hex()


def report_internal_error(request_id: str, error: BaseException) -> RequestError:
    """Logs and counts a fault of the frontend's own, and returns what its client is told."""
    report_exception(Incident.INTERNAL_ERROR, "request {request} failed in the frontend", error, request=request_id)
    return RequestError("the frontend failed: see its log", code=ErrorCode.INTERNAL)


def _known_sum(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
