"""What a worker needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import dataclass

from warmroute.protocol.card import ModelCard
from warmroute.protocol.errors import RequestError
from warmroute.protocol.frames import EngineInfo
from warmroute.protocol.kv_events import KvEvent
from warmroute.protocol.requests import FinishReason, TokenRequest

Publish = Callable[[Sequence[KvEvent]], None]


@dataclass(frozen=True)
class EngineSettings:
    model: str | None
    name: str
    args: Sequence[str] = ()
    http_port: int = 0


@dataclass(frozen=True, slots=True)
class EngineOutput:
    token_ids: Sequence[int]
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None


class EngineDiedError(Exception):
    """The engine will answer no further request, so its streams should move to another worker."""


class Engine(ABC):
    """The constructor loads the model and may block for minutes. It runs before the event loop does."""

    card: ModelCard
    info: EngineInfo
    # As the engine reports it.
    accelerator: str | None = None
    needs_warm_up = False

    @abstractmethod
    def generate(self, request: TokenRequest) -> AsyncGenerator[EngineOutput, None]:
        """New tokens as they come. Closing the generator cancels the request. Stop strings are not its concern."""

    @abstractmethod
    async def run(self, publish: Publish) -> None:
        """Does the engine's background work and passes on its KV events. Ends only by raising."""

    def kv_usage(self) -> float | None:
        """The share of the KV cache that running requests hold, or None when the engine does not say."""
        return None

    def close(self) -> None:  # noqa: B027
        """Ends the engine's threads and processes."""


def refuse_unsupported(engine: str, parameters: Iterable[tuple[str, object]]) -> None:
    """Raises for the first parameter whose value asks for something."""
    for name, value in parameters:
        if value:
            raise RequestError(f"the {engine} engine does not support {name}: leave it out", param=name)
