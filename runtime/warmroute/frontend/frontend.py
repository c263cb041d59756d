"""The frontend as a whole: what all its requests share, and the background work that keeps its workers connected."""

import asyncio
import hmac
import os
import time
from collections.abc import AsyncIterator, Sequence

from prometheus_client import CollectorRegistry

from warmroute.frontend.adapters import AdapterFile
from warmroute.frontend.auth import ApiKeys
from warmroute.frontend.connection import WorkerConnection
from warmroute.frontend.isolation import MemoryBudget, give_back_memory
from warmroute.frontend.models import ModelRegistry, ServedModel
from warmroute.frontend.reports import FleetCollector, demand_report
from warmroute.frontend.settings import FrontendSettings
from warmroute.observability.incidents import Incident, report
from warmroute.observability.metrics import FrontendMetrics
from warmroute.protocol.adapters import AdapterSource
from warmroute.protocol.errors import ErrorCode, RequestError, first_line, first_of
from warmroute.protocol.registration import ModelRecord
from warmroute.protocol.reports import FrontendDemand
from warmroute.protocol.retry import backoff_s
from warmroute.spec.models import Policy

_MEMORY_CHECK_S = 1
# The failed attempts to connect that get no warning. A worker that was lost has had its warning, and stays listed
# until its lease ends.
_UNREPORTED_ATTEMPTS = 2
_UNREPORTED_ATTEMPTS_AFTER_LOSS = 9


class Frontend:
    """Holds a frontend's models, keys, memory budget and metrics, and connects to every worker that is listed."""

    def __init__(
        self,
        pool_key: bytes,
        policy: Policy,
        settings: FrontendSettings,
        registry: CollectorRegistry,
        *,
        api_keys: ApiKeys | None = None,
        has_one_model: bool = False,
    ) -> None:
        """With `has_one_model`, no second model can ever join: the engine is local, or the pool is one resource's."""
        self.settings = settings
        self.api_keys = api_keys or ApiKeys(None)
        self.has_one_model = has_one_model
        self.memory = MemoryBudget(settings.memory_bytes)
        self.metrics = FrontendMetrics(registry)
        self.models = ModelRegistry(policy, settings, self.metrics)
        self.has_listing = False
        # The model that the frontend was started for, if any.
        self.own_model: str | None = None
        # It lists that model's adapters.
        self.adapter_file: AdapterFile | None = None
        # A pool's frontends have the same key, so that their records add up to one trace. An empty one is no secret.
        self.record_key = hmac.digest(pool_key or os.urandom(32), b"request records", "sha256")
        self.record_key_id = hmac.digest(self.record_key, b"id", "sha256").hex()[:8]
        self._pool_key = pool_key
        self._listed: set[str] = set()
        self._all_registered_at = 0.0
        self._followed: dict[str, ServedModel] = {}
        self._connections: dict[str, WorkerConnection] = {}
        self._card_loading = asyncio.Lock()
        registry.register(FleetCollector(self.models, self.memory))

    @property
    def open_requests(self) -> int:
        """Counts the requests that are queued or being answered, however many choices each has."""
        return sum(len(model.open_requests) for model in self.models)

    @property
    def current_model(self) -> str | None:
        """For a gateway's alias. During a change of model it is the old one, until the new one has a worker."""
        current = max(self.models, key=lambda model: (model.has_workers, model.name == self.own_model), default=None)
        return current.name if current else None

    def find_model(self, name: str | None) -> tuple[ServedModel, AdapterSource | None]:
        """Workers bring names with them, so no name is known to be wrong until they have had time to register."""
        try:
            return self.models.find(name)
        except RequestError as error:
            if not self.has_listing:
                message = "this frontend has yet to read which models there are: retry, and check etcd if it lasts"
            elif error.code is ErrorCode.UNKNOWN_MODEL and time.monotonic() < self._all_registered_at:
                message = f"{error}. This frontend is new and workers may still be registering, so retry"
            else:
                raise
            raise RequestError(message, code=ErrorCode.UNAVAILABLE) from None

    def demand_report(self) -> FrontendDemand:
        return demand_report(self.models, lambda worker: self._connections[worker.id].host)

    def fail_all(self, error: RequestError) -> int:
        """Fails every open request, and returns how many there were."""
        return sum(model.fail_all(error) for model in self.models)

    async def run(self, listings: AsyncIterator[Sequence[ModelRecord]]) -> None:
        """Runs until it is cancelled. Each listing names all the workers that discovery knows at that time."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tick())
            tasks.create_task(self._give_back_memory_after_bursts())
            tasks.create_task(self.api_keys.follow_files())
            if self.adapter_file and self.own_model:
                set_adapters = self.models.add(self.own_model).set_adapters
                set_adapters(self.adapter_file.sources)
                tasks.create_task(self.adapter_file.follow(set_adapters))
            async for records in listings:
                self._listed = {record.worker_id for record in records}
                for record in records:
                    if record.worker_id not in self._followed:
                        self._followed[record.worker_id] = model = self.models.add(record.model_name, record.aliases)
                        tasks.create_task(self._follow(model, record))
                if not self.has_listing:
                    self.has_listing, self._all_registered_at = True, time.monotonic() + self.settings.registration_s

    async def _follow(self, model: ServedModel, record: ModelRecord) -> None:
        """Connects to a worker for as long as it is listed.

        A connection that works is kept even when the worker is no longer listed, because that may be etcd's fault.
        """
        failures, unreported = 0, _UNREPORTED_ATTEMPTS
        while record.worker_id in self._listed:
            self._connections[record.worker_id] = WorkerConnection(model, record, self.settings)
            try:
                await self._connections[record.worker_id].run(self._pool_key, self._card_loading)
                failures, unreported = 0, _UNREPORTED_ATTEMPTS_AFTER_LOSS
            except Exception as error:
                # Whatever is wrong with one worker must not stop the others from being served.
                failures += 1
                if failures == unreported + 1:
                    report(
                        Incident.WORKER_UNREACHABLE,
                        "cannot use worker {worker} at {address} ({cause}): retrying while it is listed",
                        worker=record.worker_id,
                        address=f"{record.host}:{record.port}",
                        cause=first_line(first_of(error)),
                    )
            del self._connections[record.worker_id]
            await asyncio.sleep(backoff_s(failures + 1, first_s=0.25, longest_s=3))
        del self._followed[record.worker_id]
        if self.has_one_model and self.own_model not in (None, model.name) and model not in self._followed.values():
            # The resource has another model now, so no worker of this one will come again.
            self.models.remove(model)
        # The worker's index can have taken many megabytes.
        await asyncio.to_thread(give_back_memory)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self.settings.check_s)
            for connection in self._connections.values():
                connection.check_silence()
            for model in self.models:
                model.tick()

    async def _give_back_memory_after_bursts(self) -> None:
        while True:
            await asyncio.sleep(_MEMORY_CHECK_S)
            if self.memory.has_shrunk():
                await asyncio.to_thread(give_back_memory)
