"""One request on a worker, from its Submit to its last delta."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from warmroute.engines.engine import Engine, EngineOutput
from warmroute.protocol.deltas import Delta, Details
from warmroute.protocol.errors import Fault, RequestError
from warmroute.protocol.frames import Submit
from warmroute.protocol.requests import TokenRequest, fit_context
from warmroute.text.tokenizer import Tokenizer
from warmroute.worker.answer import Answer
from warmroute.worker.chat_answer import chat_deltas

# Other streams get a turn after so many, since a parser can take a millisecond a token.
_REPLAYED_TOKENS = 32


def stream_deltas(engine: Engine, tokenizer: Tokenizer | None, submit: Submit) -> AsyncGenerator[Delta, None]:
    """The last delta, and only that one, has a finish reason."""
    if engine.media_guard and engine.media_guard.concerns(submit.request):
        return _deltas_with_media(engine, tokenizer, submit)
    return _deltas(engine, tokenizer, submit)


async def _deltas_with_media(
    engine: Engine, tokenizer: Tokenizer | None, submit: Submit
) -> AsyncGenerator[Delta, None]:
    assert engine.media_guard is not None
    submit = replace(submit, request=await engine.media_guard.prepare(submit.request))
    async with aclosing(_deltas(engine, tokenizer, submit)) as deltas:
        async for delta in deltas:
            yield delta


def _deltas(engine: Engine, tokenizer: Tokenizer | None, submit: Submit) -> AsyncGenerator[Delta, None]:
    chunks = engine.chat(submit.request) if submit.request.chat and not submit.resumed_ids else None
    if chunks:
        return chat_deltas(submit.stream_id, chunks)
    assert tokenizer is not None
    return _token_deltas(engine, tokenizer, submit)


async def _token_deltas(engine: Engine, tokenizer: Tokenizer, submit: Submit) -> AsyncGenerator[Delta, None]:
    request, parser, opening = submit.request, None, Details()
    if request.chat and engine.chats:
        request, parser = await engine.chats.prepare(request)
    elif text := request.text:
        token_ids = await asyncio.to_thread(tokenizer.encode, text.text, add_special_tokens=text.add_special_tokens)
        request = replace(request, token_ids=token_ids)
    if not submit.request.token_ids:
        opening.prompt_ids = list(request.token_ids)
        if not request.stopping.max_tokens:
            yield Delta(submit.stream_id, [], "", "length", details=opening)
            return
        param = "prompt" if request.text else "messages"
        stopping = fit_context(request.stopping, len(request.token_ids), engine.card.context_tokens, param=param)
        request = replace(request, stopping=stopping)
    # A grammar would take the tokens so far for part of the prompt, and start afresh after them.
    opening.is_pinned = request.constraint is not None or not engine.can_resume(request)
    if opening.is_pinned and submit.resumed_ids:
        # The worker that began it has the same model under another engine, or under other flags.
        message = "the stream's worker was lost, and the next cannot keep to its sampling parameters: send it again"
        raise RequestError(message, fault=Fault.UNAVAILABLE)
    answer = Answer(submit.stream_id, request, tokenizer, engine.card.eos_token_ids, parser, opening)
    if resumed_ids := submit.resumed_ids:
        for start in range(0, len(resumed_ids), _REPLAYED_TOKENS):
            answer.replay(resumed_ids[start : start + _REPLAYED_TOKENS])
            await asyncio.sleep(0)
        request = _continuation(request, resumed_ids)
    async with aclosing(engine.generate(request)) as outputs:
        async for output in outputs:
            if output.prompt_scores is not None:
                await asyncio.to_thread(answer.add_prompt_scores, output.prompt_scores)
            yield (delta := answer.add(output))
            if delta.finish_reason:
                return
    yield answer.add(EngineOutput([], "stop"))


def _continuation(request: TokenRequest, resumed_ids: Sequence[int]) -> TokenRequest:
    stopping = replace(
        request.stopping,
        max_tokens=request.stopping.max_tokens - len(resumed_ids),
        min_tokens=max(0, request.stopping.min_tokens - len(resumed_ids)),
    )
    return replace(request, token_ids=[*request.token_ids, *resumed_ids], stopping=stopping, prompt_scoring=None)
