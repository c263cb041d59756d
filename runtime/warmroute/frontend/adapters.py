"""The LoRA adapters of one model: their list, what the workers have made of each, and the version that requests get."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from warmroute.observability.incidents import Incident, report
from warmroute.protocol.adapters import AdapterOffer, AdapterSource, WantedAdapter
from warmroute.protocol.errors import ErrorCode, RequestError, SetupError
from warmroute.protocol.frames import WantAdapters
from warmroute.protocol.reports import AdapterReport
from warmroute.routing.workers import WorkerState
from warmroute.spec.adapters import parse_adapters
from warmroute.spec.bounded_yaml import MAX_FILE_BYTES

_log = logging.getLogger(__name__)
# For each adapter. That covers the two sides of a rollout, with two versions each.
_KEPT_PROOFS = 4


def _offer(worker: WorkerState, source: AdapterSource) -> AdapterOffer:
    return worker.adapters.offers.get(source) or AdapterOffer(source)


class ModelAdapters:
    """Holds the list, and reads the rest from the workers' offers."""

    def __init__(self, workers: Callable[[], Sequence[WorkerState]]) -> None:
        self.sources: dict[str, AdapterSource] = {}
        self._workers = workers
        self._awaited = Counter[AdapterSource]()
        self._versions: dict[AdapterSource, str] = {}
        # They outlast the workers, so that those which wake from zero need not try every adapter again.
        self._proofs: dict[AdapterSource, tuple[str, ...]] = {}
        self._has_news = asyncio.Event()
        self._wanted = WantAdapters()
        self._is_outdated = self._has_unlisted = False

    def replace(self, sources: Sequence[AdapterSource]) -> None:
        self.sources, self._is_outdated = {source.name: source for source in sources}, True

    def note_offers(self) -> None:
        """Call this after a worker has made an offer, or has come or gone."""
        self._is_outdated = True
        self._has_news.set()

    async def wait_for_version(self, source: AdapterSource, limit_s: float) -> str:
        """Returns the version for a new request. Meanwhile the workers fetch this adapter before others."""
        if version := self.version_of(source):
            return version
        self._awaited[source] += 1
        self._is_outdated |= self._awaited[source] == 1
        try:
            async with asyncio.timeout(limit_s):
                while (found := self.report(source)).state in ("Loading", "NoWorker"):
                    self._has_news.clear()
                    await self._has_news.wait()
        except TimeoutError:
            message = f"no worker had the adapter {source.name} within {limit_s:g} s: check their logs"
            raise RequestError(message, code=ErrorCode.UNAVAILABLE) from None
        finally:
            self._awaited -= Counter([source])
            self._is_outdated |= source not in self._awaited
        if found.error:
            message = f"the adapter {source.name} cannot be used: {found.error}"
            raise RequestError(message, code=ErrorCode.UNAVAILABLE, param="model", is_final=True)
        return found.version

    def wanted(self, in_use: Callable[[], list[AdapterSource]]) -> WantAdapters:
        """Returns the same frame until it has changed.

        An adapter that has left the list stays in the frame while a request uses it, so that its streams can move.
        """
        if self._is_outdated or self._has_unlisted:
            unlisted = [source for source in in_use() if self.sources.get(source.name) != source]
            sources = dict.fromkeys([*self._awaited, *unlisted, *self.sources.values()])
            frame = WantAdapters([self._wanted_adapter(source) for source in sources])
            self._proofs = {each.source: each.proofs for each in frame.wanted}
            self._versions = {source: version for source, version in self._versions.items() if source in sources}
            self._wanted = self._wanted if frame == self._wanted else frame
            self._is_outdated, self._has_unlisted = False, len(sources) > len(self.sources)
        return self._wanted

    def version_of(self, source: AdapterSource) -> str:
        """Keeps to one version for as long as any worker offers it, since a worker with another may be out of date.

        If the files have really changed, each worker withdraws the old version before it runs another request on it.
        """
        offered = [offer.version for offer in self._offers(source) if offer.version]
        if offered and self._versions.get(source) not in offered:
            self._versions[source] = Counter(offered).most_common(1)[0][0]
        return self._versions[source] if offered else ""

    def report(self, source: AdapterSource) -> AdapterReport:
        if version := self.version_of(source):
            return AdapterReport(source, "Ready", version=version)
        offers = self._offers(source)
        if not offers:
            return AdapterReport(source, "NoWorker")
        # A silent worker is back or lost within seconds, and may be the only one that can run the adapter.
        paused = [_offer(worker, source) for worker in self._workers() if worker.is_silent and not worker.draining]
        if any(offer.is_pending for offer in offers) or any(not offer.error for offer in paused):
            return AdapterReport(source, "Loading")
        return AdapterReport(source, "Failed", offers[-1].error)

    def reports(self) -> list[AdapterReport]:
        return [self.report(source) for source in self.sources.values()]

    def is_gone(self, source: AdapterSource, version: str, workers: Sequence[WorkerState]) -> bool:
        """Whether all these workers have fetched the adapter, and none has found this version."""
        offers = [_offer(worker, source) for worker in workers]
        return bool(offers) and not any(offer.is_pending or offer.version == version for offer in offers)

    def _wanted_adapter(self, source: AdapterSource) -> WantedAdapter:
        offers = [offer for offer in self._offers(source) if offer.version]
        proofs = list(dict.fromkeys([*self._proofs.get(source, ()), *(offer.proof for offer in offers)]))
        versions = frozenset(offer.version for offer in offers)
        return WantedAdapter(source, versions, tuple(proofs[-_KEPT_PROOFS:]), source in self._awaited)

    def _offers(self, source: AdapterSource) -> list[AdapterOffer]:
        return [_offer(worker, source) for worker in self._workers() if worker.is_accepting]


class AdapterFile:
    """The file that lists a frontend's adapters. In a pod it exists only while there are any."""

    def __init__(self, path: Path, taken_names: Sequence[str], *, reread_s: float = 0.5) -> None:
        self._path, self._taken_names, self._reread_s = path, taken_names, reread_s
        try:
            self._content = self._read()
            self.sources = self._parse(self._content)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot use the adapters in {path}: {error}") from None
        if self._content is None:
            _log.info("serving no adapters for as long as %s does not exist", path)

    async def follow(self, on_change: Callable[[Sequence[AdapterSource]], None]) -> NoReturn:
        """A mistake in the file leaves the list as it was."""
        seen, has_failed = self._content, False
        while True:
            await asyncio.sleep(self._reread_s)
            try:
                # An editor may not have finished writing, so a change counts once it has been seen twice.
                before, seen = seen, await asyncio.to_thread(self._read)
                if seen == before != self._content:
                    self._content, has_failed = seen, False
                    self.sources = await asyncio.to_thread(self._parse, seen)
                    _log.info("the list of adapters has changed: there are now %d", len(self.sources))
                    on_change(self.sources)
            except (OSError, ValueError) as error:
                if not has_failed:
                    message = "cannot use the adapters in {file} ({cause}): keeping the last list"
                    report(Incident.ADAPTER_UNUSABLE, message, file=self._path, cause=str(error))
                has_failed = True

    def _read(self) -> bytes | None:
        try:
            with self._path.open("rb") as file:
                # One byte over the limit is enough for the file to be refused.
                return file.read(MAX_FILE_BYTES + 1)
        except FileNotFoundError:
            return None

    def _parse(self, content: bytes | None) -> list[AdapterSource]:
        adapters = parse_adapters(content or b"", self._taken_names)
        return [AdapterSource(each.name, each.model, each.revision) for each in adapters]
