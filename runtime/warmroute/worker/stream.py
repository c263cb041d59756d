"""One request on a worker: the engine's tokens through the text stage."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from warmroute.engines.engine import Engine
from warmroute.protocol.frames import Submit
from warmroute.protocol.requests import Delta, TokenRequest
from warmroute.text.stage import TextStage
from warmroute.text.tokenizer import Tokenizer


async def stream_deltas(engine: Engine, tokenizer: Tokenizer, submit: Submit) -> AsyncGenerator[Delta, None]:
    """The last delta, and only that one, has a finish reason."""
    stage = TextStage(tokenizer, submit.request, engine.card.eos_token_ids)
    # The client has this text already. Replaying it restores what was held back: half a character or stop string.
    stage.add(submit.resumed_ids)
    is_counted = False
    async with aclosing(engine.generate(_continuation(submit.request, submit.resumed_ids))) as outputs:
        async for output in outputs:
            token_ids, text = stage.add(output.token_ids)
            if output.finish_reason:
                text += stage.finish(output.finish_reason)
            cached_tokens = None if is_counted else output.cached_tokens
            is_counted = is_counted or cached_tokens is not None
            yield Delta(submit.stream_id, token_ids, text, stage.finish_reason, cached_tokens)
            if stage.finish_reason:
                return
    yield Delta(submit.stream_id, [], stage.finish("stop"), "stop")


def _continuation(request: TokenRequest, resumed_ids: Sequence[int]) -> TokenRequest:
    stopping = replace(
        request.stopping,
        max_tokens=request.stopping.max_tokens - len(resumed_ids),
        min_tokens=max(0, request.stopping.min_tokens - len(resumed_ids)),
    )
    return replace(request, token_ids=[*request.token_ids, *resumed_ids], stopping=stopping)
