"""The request model: a request has one sequence for each choice, and a sequence has one attempt for each worker.

Each class writes only its own fields. The one exception is `frontend.relay`, which runs for every token, and so adds it
directly to the sequence, its attempt and the worker's load.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from warmroute.kv.hashing import Prefix
from warmroute.observability.misses import CacheForecast
from warmroute.protocol.adapters import AdapterSource
from warmroute.protocol.deltas import Delta, Details, FinishReason
from warmroute.protocol.frames import Submit
from warmroute.protocol.handoffs import Handoff
from warmroute.protocol.requests import TokenRequest
from warmroute.routing.load import LoadReservation
from warmroute.routing.router import Plan
from warmroute.scheduling.recovery import RecoveryHistory


class Request(Protocol):
    """What scheduling needs of a client's request. The frontend's `RequestContext` and the simulator provide it."""

    id: str
    caller_id: str
    # Teams share the workers by their weights. It is empty for a request that has none.
    team: str
    weight: int
    # Among one team's requests, a lower priority goes first.
    priority: int
    adapter: AdapterSource | None
    choices: int
    body_bytes: int
    admitted_at: float
    is_streamed: bool
    sequences: list["SequenceState"]
    trace_headers: dict[str, str]

    @property
    def has_begun(self) -> bool:
        """Whether any part of the request has ever been given to a worker."""

    def note_output(self, sequence: "SequenceState") -> None:
        """Carries out a `NotifyOutput` command."""

    def fail(self, error: Exception) -> object:
        """Carries out a `FailRequest` command, and cancels the request's other sequences."""


@dataclass(slots=True)
class OutputChunk:
    """What one choice has gained since its last chunk. API adapters format these."""

    index: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None
    details: Details | None


class Attempt(LoadReservation):
    """One run of a sequence on one worker.

    It reserves its load and its blocks at once, so that the next decision sees them before the worker reports them.
    """

    def __init__(self, attempt_id: int, sequence: "SequenceState", plan: Plan, now: float, waited_s: float) -> None:
        # The tokens to come from host memory, and from storage.
        self.loads = plan.predicted[1:] if plan.worker.audit.is_trusted else (0, 0)
        tokens = {"prompt_tokens": plan.prompt_tokens, "prefill_tokens": plan.prefill_tokens}
        super().__init__(plan.worker.load, **tokens, load_tokens=sum(self.loads) + plan.transfer_tokens)
        # Frames call this `stream_id`. It is new for each attempt, since a sequence can return to a worker that is
        # still sending frames about its first run there.
        self.id = attempt_id
        self.sequence = sequence
        self.worker = plan.worker
        self.started_at = now
        self.waited_s = waited_s
        self.resumed_tokens = len(sequence.output_ids)
        # After a loss, the next worker confirms the sequence before its engine gets it. See `decide_recovery`.
        self.awaits_receipt = sequence.history.migrations > 0
        self.plan = plan
        # The relay keeps its way to the client here, so that it is gone when the attempt is.
        self.writer: Any = None
        self._missing_blocks = plan.block_hashes[plan.matched_blocks :]
        plan.index.hold(self._missing_blocks)
        if adapter := sequence.token_request.adapter:
            self.worker.adapters.reserve(adapter)
        # A prompt that is handed off counts once, on its prefill worker.
        if not plan.transfer_tokens:
            self.worker.predicted.add(prompt_tokens=plan.prompt_tokens, cached_tokens=sum(plan.predicted))

    def submit_frame(self, handoff: Handoff | None) -> Submit:
        sequence, plan = self.sequence, self.plan
        return Submit(
            self.id,
            sequence.token_request,
            plan.prefill_tokens,
            list(sequence.output_ids),
            self.awaits_receipt,
            sequence.request.id,
            sequence.request.trace_headers,
            host_tokens=self.loads[0],
            storage_tokens=self.loads[1],
            is_prefill_only=plan.is_prefill_only,
            handoff=handoff,
            transfer_tokens=plan.transfer_tokens,
        )

    def note_receipt(self) -> None:
        self.awaits_receipt = False

    def check_hit(self, measured_tokens: int) -> None:
        """Compares the engine's count of cached tokens with the prediction."""
        if not (self.plan.is_uncertain or self.plan.transfer_tokens):
            # A volume that fails is no reason to distrust the worker's own index. Its loads then earn no credit.
            predicted = self.plan.predicted
            own_tokens = sum(predicted) if self.worker.volume is None else predicted.gpu + predicted.host
            self.worker.check_hit(predicted_tokens=own_tokens, measured_tokens=measured_tokens)

    def close(self) -> None:
        super().close()
        self.plan.index.release(self._missing_blocks)
        if adapter := self.sequence.token_request.adapter:
            self.worker.adapters.release(adapter)
        if self.is_decoding:
            self.plan.index.note_computed(self.plan.block_hashes)


class SequenceState:
    """One choice of a request, from the queue to its last token.

    It outlives the workers that it runs on, because it keeps the tokens from which another worker can resume it.
    """

    def __init__(
        self, request: Request, index: int, token_request: TokenRequest, guessed_ids: Sequence[int] = ()
    ) -> None:
        """Where the worker will render the prompt, the router goes by `guessed_ids`."""
        self.request = request
        self.index = index
        self.token_request = token_request
        self.attempt: Attempt | None = None
        self.history = RecoveryHistory()
        self.has_begun = False
        self.forecast: CacheForecast | None = None
        # The worker and the start of each attempt.
        self.starts: list[tuple[str, float]] = []
        # The worker that the response names: the first one whose output the client can have seen.
        self.first_worker_id: str | None = None
        self.first_token_at: float | None = None
        self.last_token_at = -math.inf
        self._guessed_ids = guessed_ids
        self.discard_output()

    @property
    def token_counts(self) -> tuple[int, int]:
        """The number of tokens in the prompt, and in the answer."""
        return self._engine_token_counts or (len(self.prompt_ids), len(self.output_ids))

    def discard_output(self, *, forget_worker: bool = False) -> None:
        """Goes back to the prompt. That is possible only while the client has seen none of the output."""
        self.prompt_ids = self.token_request.token_ids
        self.output_ids: list[int] = []
        self.read_tokens = 0
        self.cached_tokens: int | None = None
        self.reasoning_tokens: int | None = None
        self.finish_reason: FinishReason | None = None
        self.cannot_migrate = False
        self._engine_token_counts: tuple[int, int] | None = None
        self._clear_unread()
        if forget_worker:
            self.first_worker_id = None

    @property
    def routed_ids(self) -> Sequence[int]:
        """The prompt's ids, or those that stand in for them where the worker renders it."""
        return self.token_request.token_ids or self._guessed_ids

    @property
    def may_hand_off(self) -> bool:
        """A sequence gets one try. A prefill worker takes only token ids, and passes on nothing but their blocks."""
        request = self.token_request
        return not self.has_begun and bool(request.token_ids) and not request.prompt_logprobs

    def has_prompt_of(self, other: "SequenceState") -> bool:
        """Whether both are choices of one prompt, whose token ids they then share."""
        return self.token_request.token_ids is other.token_request.token_ids and self._guessed_ids is other._guessed_ids

    def prefix(self) -> Prefix:
        """Returns all that a worker would have to compute to go on with this sequence."""
        request, token_ids = self.token_request, self.routed_ids
        return Prefix(
            [*token_ids, *self.output_ids] if self.output_ids else token_ids,
            request.cache_salt,
            request.adapter,
            is_guessed=not request.token_ids,
            # The cache does not hold a prompt's logprobs, so an engine computes such a prompt again.
            can_hit=bool(self.output_ids) or not (request.prompt_logprobs or request.pooling),
        )

    def note_forecast(self, forecast: CacheForecast) -> None:
        self.forecast = forecast

    def begin_attempt(self, attempt: Attempt) -> None:
        self.starts.append((attempt.worker.id, attempt.started_at))
        self.attempt, self.has_begun = attempt, True
        if not attempt.plan.is_prefill_only:
            self.first_worker_id = self.first_worker_id or attempt.worker.id

    def end_attempt(self) -> None:
        if self.attempt:
            self.attempt.close()
        self.attempt = None

    def append(self, delta: Delta, now: float) -> None:
        """Adds what the worker has made in one step."""
        # What a worker finds in its cache of a resumed sequence is no hit of the client's.
        if self.cached_tokens is None and self.attempt and not self.attempt.resumed_tokens:
            self.cached_tokens = delta.cached_tokens
        if delta.token_ids:
            self.output_ids += delta.token_ids
            self.last_token_at = now
            if self.first_token_at is None:
                self.first_token_at = now
        if delta.text:
            self._unread_texts.append(delta.text)
        if delta.details:
            self._append_details(delta.details)
        self.finish_reason = delta.finish_reason
        if delta.finish_reason or (self.request.is_streamed and (delta.text or delta.details)):
            self.has_output = True

    def read_output(self) -> OutputChunk:
        """Returns all that is unread as one chunk, so a client that is slow to read gets fewer and longer chunks."""
        token_ids, text = self.output_ids[self.read_tokens :], "".join(self._unread_texts)
        chunk = OutputChunk(self.index, token_ids, text, self.finish_reason, self._unread_details)
        self.read_tokens = len(self.output_ids)
        self._clear_unread()
        return chunk

    def _clear_unread(self) -> None:
        # Whether there is something to send. An answer that is not streamed has nothing until it has finished.
        self.has_output = False
        self.unread_logprobs = 0
        self._unread_texts: list[str] = []
        self._unread_details: Details | None = None

    def _append_details(self, details: Details) -> None:
        self.prompt_ids = details.prompt_ids or self.prompt_ids
        self.cannot_migrate |= details.cannot_migrate
        self._engine_token_counts = details.token_counts
        self.reasoning_tokens = details.reasoning_tokens
        self.unread_logprobs += sum(map(len, details.logprobs)) + sum(map(len, details.prompt_logprobs or ()))
        if self._unread_details:
            self._unread_details.extend(details)
        else:
            self._unread_details = details
