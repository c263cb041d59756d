"""Times streamed completions."""

import time


async def timed(session, url, prompt, output_tokens, started_at=None):
    """The times to the first token and to the end. A request that fails ends the benchmark."""
    started_at = started_at or time.monotonic()
    body = {"model": "m", "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "stream": True}
    first_at, tail = None, b""
    async with session.post(f"{url}/v1/completions", json=body | {"temperature": 0}) as response:
        assert response.status == 200, await response.text()
        async for chunk in response.content.iter_any():
            first_at = first_at or (time.monotonic() if b'"choices"' in chunk else None)
            tail = tail[-1000:] + chunk
    assert b'"finish_reason":"length"' in tail, tail
    return first_at - started_at, time.monotonic() - started_at
