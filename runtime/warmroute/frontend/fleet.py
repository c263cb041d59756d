"""Keeps a connection to every worker that discovery lists, or that is still heard from."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from warmroute.frontend.dispatcher import Dispatcher
from warmroute.frontend.limits import Limits
from warmroute.frontend.prompts import PromptEncoder
from warmroute.frontend.served_model import Revision, ServedModel
from warmroute.frontend.timings import Timings
from warmroute.protocol.channel import Channel, greet_worker
from warmroute.protocol.errors import Fault, RequestError, first_line
from warmroute.protocol.frames import HEARTBEAT_S, Step
from warmroute.protocol.registration import ModelRecord
from warmroute.routing.policies import make_picker
from warmroute.routing.workers import WorkerState
from warmroute.spec.models import Policy

_log = logging.getLogger(__name__)
_CONNECT_TIMEOUT_S = 30
_SILENCE_S = 5 * HEARTBEAT_S


@dataclass
class _Contact:
    model: ServedModel
    worker: WorkerState
    channel: Channel
    host: str
    heard_at: float


class Fleet:
    def __init__(self, key: bytes, policy: Policy, limits: Limits, timings: Timings) -> None:
        self.limits = limits
        self.models: dict[str, ServedModel] = {}
        self.has_listing = False
        self._key = key
        self._policy: Policy = policy
        self._timings = timings
        self._listed: set[str] = set()
        self._followed: set[str] = set()
        self._contacts: dict[str, _Contact] = {}
        # Workers that share a card arrive together, and its tokenizer should be built once.
        self._card_loading = asyncio.Lock()

    def add_model(self, name: str) -> ServedModel:
        """A name stays listed when its workers go, so that its requests wait for the next ones."""
        if name not in self.models:
            self.models[name] = ServedModel(name, self.limits)
        return self.models[name]

    def find_model(self, name: str | None) -> ServedModel:
        if name is None and len(self.models) == 1:
            (name,) = self.models
        if name is None or name not in self.models:
            served = f"use {' or '.join(sorted(self.models))}" if self.models else "no worker has registered yet"
            if name is None:
                raise RequestError(f"model is missing: {served}", param="model")
            raise RequestError(f"there is no model {name[:200]!r}: {served}", fault=Fault.UNKNOWN_MODEL, param="model")
        return self.models[name]

    def host_of(self, worker: WorkerState) -> str:
        return self._contacts[worker.id].host

    async def run(self, listings: AsyncIterator[Sequence[ModelRecord]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_for_silence())
            async for records in listings:
                self._listed = {record.worker_id for record in records}
                for record in records:
                    if record.worker_id not in self._followed:
                        self._followed.add(record.worker_id)
                        tasks.create_task(self._follow(self.add_model(record.model_name), record))
                self.has_listing = True

    async def _watch_for_silence(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for contact in self._contacts.values():
                if time.monotonic() - contact.heard_at <= _SILENCE_S:
                    continue
                if not contact.worker.is_silent:
                    _log.warning("worker %s is silent: it gets no requests until it speaks", contact.worker.id)
                    contact.worker.is_silent = True
                    contact.model.workers_changed()
                # A missing key alone may be etcd's fault, and silence alone a busy engine's. Both mean that it is gone.
                if contact.worker.id not in self._listed:
                    contact.channel.abort()

    async def _follow(self, model: ServedModel, record: ModelRecord) -> None:
        failures = 0
        while record.worker_id in self._listed:
            try:
                await self._connect_and_listen(model, record)
                failures = 0
            except Exception as error:
                # Whatever is wrong with one worker must not stop the others from being served.
                if not failures:
                    place = f"{record.worker_id} at {record.host}:{record.port}"
                    _log.warning("cannot use worker %s (%s): retrying while it is listed", place, first_line(error))
                failures += 1
            await asyncio.sleep(random.uniform(0.5, 1) * min(3, 0.25 * (failures + 1)))
        self._followed.remove(record.worker_id)

    async def _connect_and_listen(self, model: ServedModel, record: ModelRecord) -> None:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            channel = Channel(*await asyncio.open_connection(record.host, record.port))
        try:
            known = model.revisions.get(record.card_digest)
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                welcome = await greet_worker(channel, self._key, record.worker_id, wants_card=known is None)
                worker = WorkerState(record.worker_id, welcome.engine)
                worker.apply(await channel.expect(Step), time.monotonic())
            async with self._card_loading:
                if known := model.revisions.get(record.card_digest, known):
                    encoder = known.encoder
                else:
                    assert welcome.card is not None
                    encoder = await asyncio.to_thread(PromptEncoder, welcome.card)
                if record.card_digest not in model.revisions:
                    pick = make_picker(self._policy, random.Random())
                    dispatcher = Dispatcher(model.name, pick, self.limits, self._timings, model.count_completed)
                    model.revisions[record.card_digest] = Revision(encoder, dispatcher)
            del welcome
            contact = _Contact(model, worker, channel, record.host, time.monotonic())
            await self._listen(contact, model.revisions[record.card_digest].dispatcher)
        finally:
            channel.abort()

    async def _listen(self, contact: _Contact, dispatcher: Dispatcher) -> None:
        model, worker, channel = contact.model, contact.worker, contact.channel
        self._contacts[worker.id] = contact
        dispatcher.attach(worker, channel)
        model.workers_changed()
        _log.info("worker %s joined %s", worker.id, model.name)
        try:
            while True:
                step = await channel.expect(Step)
                contact.heard_at = time.monotonic()
                was_accepting = worker.is_accepting
                dispatcher.receive(worker, step)
                if worker.is_accepting != was_accepting:
                    model.workers_changed()
        except OSError as error:
            _log.info("worker %s left %s: %s", worker.id, model.name, first_line(error))
        finally:
            del self._contacts[worker.id]
            dispatcher.detach(worker)
            model.workers_changed()
