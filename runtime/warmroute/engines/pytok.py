"""A user's engine in one Python file, which takes and yields token ids. docs/engines.md has the contract."""

import asyncio
import inspect
import sys
import traceback
import types
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from warmroute.engines.cards import card_from_files
from warmroute.engines.engine import (
    Engine,
    EngineDiedError,
    EngineOutput,
    EngineSettings,
    Publish,
    refuse_constraints,
    refuse_scoring,
    refuse_unsupported,
)
from warmroute.engines.flags import EngineFlags
from warmroute.protocol.deltas import FinishReason, Score
from warmroute.protocol.errors import Fault, RequestError, SetupError, first_line
from warmroute.protocol.frames import EngineInfo
from warmroute.protocol.kv_events import KvEvent
from warmroute.protocol.requests import TokenId, TokenRequest

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_SAMPLING_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "eos": "stop",
    "stop": "stop",
    "cancelled": "stop",
    "length": "length",
}


class _Info(msgspec.Struct, forbid_unknown_fields=True):
    block_size: _Positive = 16
    total_blocks: _Positive = 65_536
    max_running: _Positive = 256


class _Yield(msgspec.Struct):
    token_ids: list[TokenId]
    finish_reason: Literal["eos", "stop", "length", "cancelled"] | None = None
    cached_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    log_probs: list[float] | None = None


class PytokEngine(Engine):
    def __init__(self, path: Path, model: str, settings: EngineSettings) -> None:
        parser = EngineFlags("pytok")
        parser.add_argument("--tensor-parallel-size", default="1")
        flags = parser.read(settings.args, is_complete=False)
        self.card = card_from_files(model, flags.revision, flags.max_model_len)
        self._digest = self.card.digest()
        self._path = path = path.resolve()

        sys.path.insert(0, str(path.parent))
        sys.argv = [
            *(path.name, "--model-path", model, "--model-name", settings.name),
            *("--http-port", str(settings.http_port), "--tensor-parallel-size", flags.tensor_parallel_size),
            *settings.args,
        ]
        # Not runpy, which would put the whole path in sys.argv and take the module out of sys.modules again.
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        module.__file__ = str(path)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise SetupError(f"{self._describe(error)}: correct the engine file") from error
        self._generate: Any = getattr(module, "generate", None)
        self._kv_events: Any = getattr(module, "kv_events", None)
        # Not isasyncgenfunction, which a decorated generator would fail.
        is_another_kind = inspect.iscoroutinefunction(self._generate) or inspect.isgeneratorfunction(self._generate)
        if not callable(self._generate) or is_another_kind:
            raise SetupError(
                f"{path.name} has no async generator generate: define `async def generate(request)` with a yield"
            )
        try:
            info = msgspec.convert(getattr(module, "ENGINE_INFO", {}), _Info)
        except msgspec.ValidationError as error:
            raise SetupError(
                f"ENGINE_INFO in {path.name} is wrong ({error}): it takes block_size, total_blocks and max_running"
            ) from None
        self.info = EngineInfo(info.block_size, info.total_blocks, info.max_running, self._kv_events is not None)

    async def generate(self, request: TokenRequest) -> AsyncGenerator[EngineOutput, None]:
        refuse_unsupported("pytok", [("logit_bias", request.sampling.logit_bias), ("cache_salt", request.cache_salt)])
        refuse_constraints("pytok", request)
        scoring = request.scoring
        refuse_scoring("pytok", request.prompt_scoring, scoring if scoring and scoring.top_tokens else None)
        try:
            async with aclosing(self._generate(self._as_dict(request))) as yields:
                async for item in yields:
                    output = msgspec.convert(item, _Yield)
                    reason = _FINISH_REASONS.get(output.finish_reason)
                    scores = [[Score(*pair)] for pair in zip(output.token_ids, output.log_probs or (), strict=False)]
                    if scoring and len(scores) < len(output.token_ids):
                        break
                    yield EngineOutput(output.token_ids, reason, output.cached_tokens, scores)
                else:
                    return
        except Exception as error:
            raise RequestError(self._describe(error), fault=Fault.ENGINE) from error
        raise RequestError(f"{self._path.name} yields no log_probs: leave logprobs out", param="logprobs")

    async def run(self, publish: Publish) -> None:
        if self._kv_events is not None:
            try:
                async for event in self._kv_events():
                    publish([msgspec.convert(event, KvEvent)])
            except Exception as error:
                raise EngineDiedError(f"kv_events failed: {self._describe(error)}") from error
        await asyncio.Future()

    def _as_dict(self, request: TokenRequest) -> dict[str, Any]:
        stopping = request.stopping
        sampling = {name: getattr(request.sampling, name) for name in _SAMPLING_OPTIONS}
        return {
            "token_ids": request.token_ids,
            "eos_token_ids": list(self.card.eos_token_ids),
            "mdc_sum": self._digest,
            "annotations": [],
            "stop_conditions": {
                "max_tokens": stopping.max_tokens,
                "stop": list(stopping.stop) or None,
                "stop_token_ids_hidden": list(stopping.stop_token_ids) or None,
                "min_tokens": stopping.min_tokens or None,
                "ignore_eos": stopping.ignore_eos or None,
            },
            "sampling_options": sampling | dict.fromkeys(["n", "best_of", "use_beam_search", "length_penalty"]),
        }

    def _describe(self, error: BaseException) -> str:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self._path)
        ]
        if isinstance(error, msgspec.ValidationError) and not lines:
            return f"{self._path.name} yielded something malformed ({error})"
        place = f"{self._path.name}, line {lines[-1]}," if lines else self._path.name
        return f"{place} raised {type(error).__name__} ({first_line(error)})"
