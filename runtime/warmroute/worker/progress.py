"""Tells an engine that is stuck from one that is busy."""

import asyncio
import logging
from collections.abc import Callable, Coroutine

from warmroute.engines.engine import Engine, EngineDiedError
from warmroute.protocol.frames import HEARTBEAT_S, Load
from warmroute.protocol.incidents import Incident, report

# Over ten times what the largest models take, since a wrong verdict costs a model load.
_PREFILL_TOKEN_S = 1e-3
_CPU_PREFILL_TOKEN_S = 50e-3
# A request that has its turn needs only a step or two.
_PROBE_SHARE = 0.25


class ProgressCheck:
    def __init__(self, engine: Engine, load: Callable[[], Load], timeout_s: float) -> None:
        self._engine = engine
        self._load = load
        self._timeout_s = timeout_s
        # For how long it has had work and done none. A pause without work does not reset this: clients give up.
        self._idle_s = 0.0

    def note_output(self) -> None:
        self._idle_s = 0

    def allowed_s(self) -> float:
        token_s = _CPU_PREFILL_TOKEN_S if self._engine.accelerator == "cpu" else _PREFILL_TOKEN_S
        return self._timeout_s + token_s * self._load().queued_prefill_tokens

    async def run(self, probe: Callable[[], Coroutine[None, None, None]]) -> None:
        """Ends only by raising. `probe` has the engine answer a tiny request."""
        steps = self._engine.steps
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if steps != self._engine.steps:
                steps, self._idle_s = self._engine.steps, 0
            load = self._load()
            self._idle_s += HEARTBEAT_S * bool(load.streams)
            if not load.streams or self._idle_s <= self.allowed_s():
                continue
            if load.streams == load.prefilling_streams:
                # These may be waiting for something else, such as an image or a grammar.
                await self._try(probe)
            if self._idle_s and steps == self._engine.steps:
                message = "the engine has had work and made no token for {seconds:.0f} s: exiting"
                report(Incident.ENGINE_STUCK, message, level=logging.ERROR, seconds=self._idle_s)
                raise EngineDiedError("the engine is stuck, or needs a longer --stuck-timeout")

    async def _try(self, probe: Callable[[], Coroutine[None, None, None]]) -> None:
        # Not under a timeout, which a stuck engine could ignore.
        task = asyncio.create_task(probe())
        try:
            await asyncio.wait([task], timeout=_PROBE_SHARE * self._timeout_s)
        finally:
            if not task.cancel():
                self._idle_s = 0
