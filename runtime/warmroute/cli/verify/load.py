"""Sends a fixed number of requests, a few at a time, and says how quick the answers were.

Only a request without an answer fails the check, since the right speed depends on the model and the GPU.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from warmroute.bench.live.server_target import ServerTarget, as_text
from warmroute.bench.live.target import Answer, NoAnswerError, fresh_prompt
from warmroute.bench.results import Spread
from warmroute.cli.verify.apis import ApiChecks, reading
from warmroute.cli.verify.report import Check


@dataclass(frozen=True)
class Load:
    """How much to send. No prompt shares a prefix with another."""

    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int

    def within(self, context_tokens: int | None) -> "Load":
        if context_tokens is None or self.prompt_tokens + self.output_tokens < context_tokens:
            return self
        # The last quarter is for a template.
        prompt_tokens, output_tokens = max(1, context_tokens // 2), max(1, context_tokens // 4)
        return replace(
            self,
            prompt_tokens=min(self.prompt_tokens, prompt_tokens),
            output_tokens=min(self.output_tokens, output_tokens),
        )


async def check_load(server: ServerTarget, apis: ApiChecks, load: Load) -> Check:
    load = load.within(server.context_tokens)
    ask = partial(_generate, server, load) if "generate" in apis.tasks else partial(_pool, apis, load)
    began_at = time.perf_counter()
    timed, failures = await _send(ask, load)
    if failures:
        return Check("FAIL", "Load", f"{len(failures)} of {len(timed) + len(failures)} requests: {failures[0]}")
    elapsed_s, answers = time.perf_counter() - began_at, [answer for _, answer in timed]
    prompt_tokens, output_tokens = sum(a.prompt_tokens for a in answers), sum(a.output_tokens for a in answers)
    sizes = f"{prompt_tokens // len(answers):,} tokens in"
    rates = f"{len(answers) / elapsed_s:,.2f} requests/s, {prompt_tokens / elapsed_s:,.0f} prompt tokens/s"
    times_s = {"Whole answer": [answer.last_token_at - sent_at for sent_at, answer in timed]}
    if output_tokens:
        sizes += f" and {output_tokens // len(answers):,} out"
        rates += f", {output_tokens / elapsed_s:,.0f} output tokens/s"
        times_s["Time to first token"] = [answer.first_token_at - sent_at for sent_at, answer in timed]
        times_s["Time between tokens"] = [answer.tbt_s for answer in answers if answer.tbt_s is not None]
    figures = [(name, _spread(values)) for name, values in times_s.items() if values]
    detail = f"{len(answers)} requests, {min(load.concurrency, load.requests)} at once, of {sizes}"
    return Check("PASS", "Load", detail, [*figures, ("Throughput", rates)])


async def _send(
    ask: Callable[[], Awaitable[Answer]], load: Load
) -> tuple[list[tuple[float, Answer]], list[NoAnswerError]]:
    """Returns each answer with the time of its request. After a failure, no further request is sent."""
    timed: list[tuple[float, Answer]] = []
    failures: list[NoAnswerError] = []
    unsent = iter(range(load.requests))

    async def keep_asking() -> None:
        while not failures and next(unsent, None) is not None:
            try:
                timed.append((time.perf_counter(), await ask()))
            except NoAnswerError as error:
                failures.append(error)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(load.concurrency, load.requests)):
            tasks.create_task(keep_asking())
    return timed, failures


async def _generate(server: ServerTarget, load: Load) -> Answer:
    return await server.answer(fresh_prompt(load.prompt_tokens), load.output_tokens)


async def _pool(apis: ApiChecks, load: Load) -> Answer:
    text, cut = as_text(fresh_prompt(load.prompt_tokens)), {"truncate_prompt_tokens": load.prompt_tokens}
    if "embed" in apis.tasks:
        reply = await apis.post("/v1/embeddings", {"input": text, "encoding_format": "base64", **cut})
    else:
        reply = await apis.post("/v1/rerank", {"query": "time", "documents": [text], **cut})
    with reading():
        return Answer(now := time.perf_counter(), now, int(float(reply["usage"]["prompt_tokens"])), 0)


def _spread(values_s: Sequence[float]) -> str:
    spread = Spread.of(values_s)
    return f"p50 {1000 * spread.p50:,.1f} ms, p90 {1000 * spread.p90:,.1f} ms, max {1000 * max(values_s):,.1f} ms"
