"""One model name that clients can ask for, and the revisions behind it, of which a rollout has two."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warmroute.frontend.dispatcher import Dispatcher
from warmroute.frontend.limits import Limits
from warmroute.frontend.prompts import PromptEncoder
from warmroute.frontend.tally import Tally
from warmroute.protocol.errors import Fault, RequestError
from warmroute.routing.workers import WorkerState


@dataclass(frozen=True)
class Revision:
    """The workers that share a model card. Token ids mean the same on all of them, and on no other."""

    encoder: PromptEncoder
    dispatcher: Dispatcher


class ServedModel:
    def __init__(self, name: str, limits: Limits, tally: Tally) -> None:
        self.name = name
        self.created = int(time.time())
        self.revisions: dict[str, Revision] = {}
        self.tally = tally
        self.open_requests = 0
        self._limits = limits
        # Of requests that are waiting for a first worker, or are being tokenized.
        self._untokenized_choices = 0
        self._untokenized_bytes = 0
        self._has_workers = asyncio.Event()
        self._final_error: RequestError | None = None

    def workers(self) -> list[WorkerState]:
        return [
            worker for revision in self.revisions.values() for worker in revision.dispatcher.router.workers.values()
        ]

    def context_tokens(self) -> int | None:
        return min((each.encoder.card.context_tokens for each in self.revisions.values()), default=None)

    def queue_depth(self) -> int:
        return self._untokenized_choices + sum(len(each.dispatcher.backlog) for each in self.revisions.values())

    def waiting_bytes(self) -> int:
        return self._untokenized_bytes + sum(each.dispatcher.backlog.body_bytes for each in self.revisions.values())

    def fail_all(self, error: RequestError) -> None:
        """And every request that is still to come."""
        self._final_error = error
        self._has_workers.set()
        for revision in self.revisions.values():
            revision.dispatcher.fail_all(error)

    @contextmanager
    def waiting(self, choices: int, body_bytes: int) -> Iterator[None]:
        """Counts a request as queued before a dispatcher has it."""
        self._untokenized_choices += choices
        self._untokenized_bytes += body_bytes
        try:
            yield
        finally:
            self._untokenized_choices -= choices
            self._untokenized_bytes -= body_bytes

    def admit(self, choices: int, body_bytes: int, priority: int = 0) -> None:
        limits, depth = self._limits, self.queue_depth()
        if choices > limits.choices:
            raise RequestError(f"prompts times n is {choices}: one request can have {limits.choices}", param="n")
        self.tally.arrived += choices
        is_full = depth + choices > limits.queue_depth or self.waiting_bytes() + body_bytes > limits.queue_bytes
        backlogs = [each.dispatcher.backlog for each in self.revisions.values() if each.dispatcher.router.accepting()]
        if is_full or (backlogs and all(backlog.is_hopeless(priority) for backlog in backlogs)):
            raise self.tally.refuse()

    async def encoder(self, body_bytes: int) -> PromptEncoder:
        """For a request that needs no engine. At zero workers it waits, and so wakes one, unless a card is known."""
        if self.revisions:
            return next(reversed(self.revisions.values())).encoder
        self.admit(1, body_bytes)
        with self.waiting(1, body_bytes):
            return (await self.choose_revision()).encoder

    async def choose_revision(self) -> Revision:
        """Waits for a worker, then gives each revision its share of the requests."""
        if not self._has_workers.is_set():
            await self._wait_for_worker()
        if self._final_error:
            raise self._final_error
        revisions = list(self.revisions.values())
        if len(revisions) == 1:
            return revisions[0]
        return random.choices(revisions, [len(revision.dispatcher.router.accepting()) for revision in revisions])[0]

    async def _wait_for_worker(self) -> None:
        try:
            async with asyncio.timeout(self._limits.cold_start_wait_s):
                while not self._has_workers.is_set():
                    await self._has_workers.wait()
        except TimeoutError:
            message = f"no worker for {self.name} came up within {self._limits.cold_start_wait_s:g} s: check their logs"
            raise RequestError(message, fault=Fault.UNAVAILABLE) from None

    def workers_changed(self) -> None:
        """Call after a worker has come or gone, or has begun or ceased to take requests."""
        live = {digest for digest, revision in self.revisions.items() if revision.dispatcher.router.accepting()}
        if live or self._final_error:
            self._has_workers.set()
        else:
            self._has_workers.clear()
        for digest, revision in list(self.revisions.items()):
            dispatcher = revision.dispatcher
            dispatcher.is_superseded = bool(live) and digest not in live
            dispatcher.dispatch()
            if dispatcher.is_superseded and not dispatcher.router.workers:
                del self.revisions[digest]
