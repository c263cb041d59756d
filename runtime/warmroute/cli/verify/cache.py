"""Checks that a repeated prompt is found in the cache, and that the router had predicted what the engine found.

An answer has the engine's count in its usage. The prediction is only in a frontend's counters, so these are read before
and after each request. They tell its prediction if they have grown by its prompt and by nothing else.
"""

import random
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from warmroute.bench.live.server_target import ServerTarget
from warmroute.bench.live.target import NoAnswerError, fresh_prompt
from warmroute.cli.status.url import without_password
from warmroute.cli.verify.apis import read_body, reading
from warmroute.cli.verify.report import Check

_REUSE, _PREDICTION = "Prefix cache", "Predicted hits"
_CONVERSATIONS = 3
# A hybrid model's blocks can have 2,000 tokens, and only whole blocks hit.
_PROMPT_TOKENS = 4096
# They take long enough for the events of the prompt's blocks to reach every frontend.
_OUTPUT_TOKENS = 16
# Wherever a prompt ends within a block, so much of it is in whole blocks.
_LEAST_REUSE = 0.5
# The router's own audit takes a prediction to be off at the same point.
_MAX_ERROR = 0.25
_ROUTED, _PREDICTED = "warmroute_routed_tokens_total", "warmroute_predicted_cached_tokens_total"
_TRUSTED = "warmroute_kv_index_trusted"


@dataclass(frozen=True)
class _Counters:
    """What the frontends have sent to a model's workers, and what they expected to be cached there."""

    routed_tokens: float
    predicted_tokens: float
    distrusted_workers: frozenset[str]


@dataclass(frozen=True)
class _Sample:
    """One request of the check."""

    prompt_tokens: int
    cached_tokens: int
    # None if the counters did not tell it.
    predicted_tokens: int | None


class CacheChecks:
    """Holds a few conversations with one model, one request at a time."""

    def __init__(self, server: ServerTarget, frontends: Mapping[str, ServerTarget], *, are_named: bool) -> None:
        """`frontends` has the client for each URL with metrics. If the user has named those, they must answer."""
        self._server, self._frontends, self._are_named = server, frontends, are_named
        self._counters: _Counters | None = None
        self._problem = ""

    async def run(self) -> AsyncIterator[Check]:
        size = min(_PROMPT_TOKENS, (self._server.context_tokens or _PROMPT_TOKENS) // 2)
        firsts, repeats, branches = [], [], []
        await self._read_counters()
        try:
            for _ in range(_CONVERSATIONS):
                # The lengths vary, so that the counters of two frontends do not differ by one of them by chance.
                prompt = [*fresh_prompt(size - random.randint(0, size // 16))]
                firsts.append(await self._ask(prompt))
                repeats.append(await self._ask([*prompt, *fresh_prompt(size // 16)]))
                branches.append(await self._ask([*prompt[: size // 2], *fresh_prompt(size // 16)]))
        except NoAnswerError as error:
            yield Check("SKIP" if error.kind == "no_count" else "FAIL", _REUSE, str(error))
            yield Check("SKIP", _PREDICTION, "there are no hits to compare")
        else:
            yield _judge_reuse(firsts, repeats)
            yield self._judge_predictions([*firsts, *repeats, *branches])

    async def _ask(self, prompt: Sequence[int]) -> _Sample:
        before, answer = self._counters, await self._server.answer(prompt, _OUTPUT_TOKENS)
        if answer.cached_tokens is None:
            raise NoAnswerError("no_count", "the engine does not count its cached tokens")
        await self._read_counters()
        after, predicted_tokens = self._counters, None
        if before and after and after.routed_tokens - before.routed_tokens == answer.prompt_tokens:
            predicted_tokens = round(after.predicted_tokens - before.predicted_tokens)
        return _Sample(answer.prompt_tokens, answer.cached_tokens, predicted_tokens)

    async def _read_counters(self) -> None:
        if self._problem:
            return
        pages = []
        for url, client in self._frontends.items():
            try:
                async with client.ask(f"{url}/metrics") as response:
                    page = await read_body(response)
                with reading():
                    pages.append(_counters_in(page.decode(), self._server.model))
            except NoAnswerError as error:
                cause = "HTTP 404" if error.kind == "http_404" else error
                self._counters = None
                self._problem = f"{without_password(url)}/metrics has no frontend's counters ({cause})"
                return
        self._counters = _Counters(
            sum(each.routed_tokens for each in pages),
            sum(each.predicted_tokens for each in pages),
            frozenset(worker for each in pages for worker in each.distrusted_workers),
        )

    def _judge_predictions(self, samples: Sequence[_Sample]) -> Check:
        remedy = "give the admin port of each frontend in --admin-url"
        if self._counters is None:
            return Check("FAIL" if self._are_named else "SKIP", _PREDICTION, f"{self._problem}: {remedy}")
        if workers := sorted(self._counters.distrusted_workers):
            detail = f"{', '.join(workers[:3])} found less than predicted so often that only load decides the routing"
            return Check("FAIL", _PREDICTION, detail)
        pairs = [(each.predicted_tokens, each.cached_tokens) for each in samples if each.predicted_tokens is not None]
        if not any(map(any, pairs)):
            cause = "no hit was predicted or found"
            if len(pairs) < len(samples):
                cause = f"the counters do not match these requests: try without other traffic, or {remedy}"
            return Check("SKIP", _PREDICTION, cause)
        predicted, found = map(sum, zip(*pairs, strict=True))
        error = sum(abs(one - other) for one, other in pairs) / max(predicted, found, 1)
        detail = f"{predicted:,} tokens predicted, {found:,} found: off by {error:.0%} over {len(pairs)} requests"
        return Check("PASS" if error <= _MAX_ERROR else "FAIL", _PREDICTION, detail)


def _judge_reuse(firsts: Sequence[_Sample], repeats: Sequence[_Sample]) -> Check:
    repeated, found = sum(each.prompt_tokens for each in firsts), sum(each.cached_tokens for each in repeats)
    detail = f"{found:,} of {repeated:,} repeated tokens were cached"
    if found >= _LEAST_REUSE * repeated:
        return Check("PASS", _REUSE, detail)
    return Check(
        "FAIL", _REUSE, f"{detail}: check that prefix caching is on, the router is kv and the workers have room"
    )


def _counters_in(page: str, model: str) -> _Counters:
    """An alias or an adapter has no series of its own, and then all models count."""
    lines = [line for line in page.split("\n") if line.startswith((_ROUTED, _PREDICTED, _TRUSTED))]
    samples = [each for family in text_string_to_metric_families("\n".join(lines)) for each in family.samples]
    samples = [each for each in samples if each.labels.get("model") == model] or samples
    if not samples:
        raise NoAnswerError("no_counters", "it is another kind of process, or has no worker")
    routed, predicted = (
        sum(int(each.value) for each in samples if each.name == name) for name in (_ROUTED, _PREDICTED)
    )
    distrusted = frozenset(each.labels["worker"] for each in samples if each.name == _TRUSTED and not each.value)
    return _Counters(routed, predicted, distrusted)
