"""The interface between a worker and its engine, and the refusals that several engines share."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from warmroute.engines.chunks import Chunk
from warmroute.engines.volume import SharedVolume
from warmroute.protocol.adapters import AdapterSource
from warmroute.protocol.card import ModelCard
from warmroute.protocol.deltas import Details, FinishReason, PositionLogprobs
from warmroute.protocol.errors import ErrorCode, RequestError
from warmroute.protocol.frames import EngineInfo, Load
from warmroute.protocol.handoffs import Handoff, Role
from warmroute.protocol.kv_events import KvEvent, PrefixNamed
from warmroute.protocol.requests import LogprobOptions, Sampling, TokenRequest
from warmroute.routing.load import HitCounter
from warmroute.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    # Its HTTP client takes megabytes, which only an engine that takes media has to pay.
    from warmroute.engines.media import MediaGuard

Publish = Callable[[Sequence[KvEvent | PrefixNamed]], None]


@dataclass(frozen=True)
class Node:
    """A process's place in a worker that spans several nodes. The leader has rank 0."""

    rank: int
    nodes: int
    own_host: str
    leader_host: str
    # Two ports that are free on the leader's node, for the engine's own use.
    leader_ports: tuple[int, int]


@dataclass(frozen=True)
class EngineSettings:
    """What the command line says about an engine."""

    model: str | None
    name: str
    args: Sequence[str] = ()
    http_port: int = 0
    node: Node | None = None
    role: Role | None = None
    # The address at which other workers reach this one.
    host: str = "127.0.0.1"


# It is made for every token, and a frozen dataclass takes several times as long to make.
@dataclass(slots=True)
class EngineOutput:
    """What an engine has made for one request in one step."""

    token_ids: Sequence[int]
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None
    # When the request asks: one for each token, and once, one for each of the prompt's tokens but its first.
    logprobs: Sequence[PositionLogprobs] = ()
    prompt_logprobs: Sequence[PositionLogprobs] | None = None


@dataclass(frozen=True, slots=True)
class PoolingOutput:
    """What an engine has made of a `PoolingPart`."""

    # Each input's vector or score, as little-endian 32-bit floats.
    values: list[bytes]
    prompt_tokens: int


class EngineDiedError(Exception):
    """The engine will answer no further request, so its streams should move to another worker."""


class AnswerParser(Protocol):
    """Takes the reasoning and the tool calls out of one answer."""

    def add(self, token_ids: list[int], text: str, finish_reason: FinishReason | None, details: Details) -> str:
        """Returns the text that is neither, and puts the rest in `details`."""

    def finish_reason(self, reason: FinishReason) -> FinishReason: ...


class ChatReader(Protocol):
    """Prepares a chat on the worker, with the engine's own renderer and parsers."""

    async def prepare(self, request: TokenRequest) -> tuple[TokenRequest, AnswerParser | None]:
        """Renders the request's chat unless the frontend has. A parser can change the request too."""


class AdapterLoader(Protocol):
    """Puts LoRA adapters into an engine. The worker loads each before a request names it, and decides what to evict."""

    # How many it keeps loaded, which is at least its slots. There is room for one more, to try that one out.
    capacity: int
    # The settings that decide, with the model, which adapters fit.
    limits: str

    def locate(self, source: AdapterSource) -> Path | None:
        """Returns the adapter's folder, after a download if need be, or None if it has no files. It may block."""

    async def load(self, version: str, folder: Path | None) -> None:
        """Raises a SetupError for an adapter that does not fit, and leaves the engine as it was."""

    async def unload(self, version: str) -> None: ...


class Engine(ABC):
    """Generates tokens for a worker. The constructor loads the model, and runs before the event loop does."""

    card: ModelCard
    info: EngineInfo
    # As the engine reports it.
    accelerator: str | None = None
    # What the engine calls its model, where that is not `--model`.
    model_name: str | None = None
    # Further names that clients may use, from `--served-model-name`.
    aliases: tuple[str, ...] = ()
    needs_warm_up = False
    # An engine that can raises this with each step, so that a long prefill shows as progress.
    steps = 0
    # For a card that names a parser, or that lets the worker render.
    chats: ChatReader | None = None
    # From an engine that counts the hits of all its clients, in place of the worker's count of its own.
    hits: HitCounter | None = None
    # For a card without one, where the model has a tokenizer that only this process can run.
    tokenizer: Tokenizer | None = None
    # For an engine that would fetch the URLs in a chat. The worker then fetches them in its place.
    media_guard: "MediaGuard | None" = None
    # Where it keeps blocks that all workers share. The worker sees to its size, and reports what is there.
    shared_volume: SharedVolume | None = None
    # What it uses where a request's `Sampling` has None.
    sampling_defaults: Mapping[str, Any] = MappingProxyType({})
    # Its random numbers depend on the seed and on a token's place in the context, and not on where the prompt ends.
    seeds_by_position = False
    # For an engine whose `info` has adapter slots.
    adapters: AdapterLoader | None = None
    # With data parallelism this is the first rank. Each of the others has its own cache, and is closed with this one.
    other_ranks: Sequence["Engine"] = ()

    async def finish_loading(self) -> None:  # noqa: B027
        """Does the part of the start that needs the event loop. Only after this is the card final."""

    @abstractmethod
    def generate(self, request: TokenRequest) -> AsyncGenerator[EngineOutput, None]:
        """Yields new tokens as they come, and ignores stop strings. Closing the generator cancels the request."""

    async def pool(self, request: TokenRequest) -> PoolingOutput:
        """Embeds or scores. A frontend asks for that only if the card's `tasks` have it."""
        raise RequestError("this engine only generates text", param="model")

    async def prefill(self, request: TokenRequest) -> tuple[int, bytes | None]:
        """Computes a prompt, and keeps its blocks for a decode worker. Only an engine with that role is asked.

        Returns how many tokens were cached, and the `params` of the `Handoff`, or None if it has kept nothing.
        """
        raise RequestError("this engine cannot prefill for another", code=ErrorCode.ENGINE)

    async def release(self, handoff: Handoff) -> None:  # noqa: B027
        """Tells the prefill worker that the blocks will not be read."""

    def can_resume(self, request: TokenRequest) -> bool:
        """Whether it would follow the same sampling rules from the middle of this request's answer."""
        sampling = request.sampling.with_defaults(self.sampling_defaults)
        # A client that did not choose the seed would rather have its answer than a way to repeat it.
        loses_seed = is_seeded(sampling) and not (self.seeds_by_position or request.is_seed_picked)
        return not (loses_seed or reads_own_answer(sampling))

    def chat(self, request: TokenRequest) -> AsyncGenerator[Chunk, None] | None:
        """Answers a chat by itself, if the card says so. None leaves it to `generate`, whose streams can move."""
        return None

    @abstractmethod
    async def run(self, publish: Publish) -> None:
        """Does the engine's background work and passes on its KV events. Ends only by raising."""

    def kv_usage(self) -> float | None:
        """Returns the share of the KV cache that running requests hold, or None when the engine does not say."""
        return None

    def outside_load(self) -> Load:
        """Returns the work of clients that reach the engine without this worker."""
        return Load()

    def close(self) -> None:  # noqa: B027
        """Ends the engine's threads and processes."""


def chat_request(request: TokenRequest) -> dict[str, Any]:
    """Returns the client's request for this one choice, as `Engine.chat` needs it."""
    assert request.chat is not None
    fields: dict[str, Any] = json.loads(request.chat.request_json)
    for name in ("prompt_logprobs", "return_token_ids", "return_tokens_as_token_ids"):
        if fields.get(name, False) is not False:
            raise RequestError(f"{name} needs token ids, and this answer would have none: leave it out", param=name)
    # The frontend has given this choice its own seed, and has joined the client's salt with its key's.
    chosen = {"seed": request.sampling.seed, "cache_salt": request.cache_salt}
    return fields | {name: value for name, value in chosen.items() if value is not None}


def reads_own_answer(sampling: Sampling) -> bool:
    """Whether a rule looks at the answer so far, and not at the prompt."""
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.bad_words or sampling.has_thinking_budget
    )


def is_seeded(sampling: Sampling) -> bool:
    """Whether a seed decides the answer. An engine may start its random numbers afresh for each request."""
    return sampling.seed is not None and sampling.temperature != 0


def refuse_unsupported(engine: str, parameters: Iterable[tuple[str, object]]) -> None:
    """Raises for the first parameter whose value asks for something."""
    for name, value in parameters:
        if value:
            raise RequestError(f"the {engine} engine does not support {name}: leave it out", param=name)


def refuse_constraints(engine: str, request: TokenRequest) -> None:
    """For an engine that cannot keep tokens out of an answer."""
    if constraint := request.constraint:
        remedy = "use the vllm or the transformers engine"
        message = f"the {engine} engine cannot constrain an answer, which {constraint.param} needs: {remedy}"
        raise RequestError(message, param=constraint.param)
    refuse_unsupported(engine, [("allowed_token_ids", request.sampling.allowed_token_ids)])
    refuse_banned_text(engine, request.sampling)


def refuse_banned_text(engine: str, sampling: Sampling) -> None:
    """For an engine that cannot keep words out of an answer, or cut its reasoning short."""
    refuse_unsupported(
        engine, [("bad_words", sampling.bad_words), ("thinking_token_budget", sampling.has_thinking_budget)]
    )


def refuse_scoring(engine: str, *scorings: LogprobOptions | None) -> None:
    for scoring in filter(None, scorings):
        message = f"the {engine} engine does not give the logprobs that {scoring.param} asks for: leave it out"
        raise RequestError(message, param=scoring.param)
