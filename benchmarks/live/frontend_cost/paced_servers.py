"""The same back end as OpenAI-style servers, one on each port given, which is what vllm-router needs."""

import asyncio
import json
import sys
from contextlib import suppress

import uvloop
from aiohttp import web

from benchmarks.live.frontend_cost.paced import Clock


def event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    chunk = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 1_800_000_000, "model": "m"}
    return b"data: %b\n\n" % json.dumps(chunk | {"choices": [choice]}, separators=(",", ":")).encode()


OPENING, TOKEN, LAST = event({"role": "assistant"}), event({"content": " the"}), event({"content": " the"}, "length")


async def serve(port):
    clock = Clock()

    async def chat(request):
        tokens, opening = (await request.json())["max_tokens"], OPENING
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        with suppress(ConnectionError):
            for _ in range(tokens - 1):
                await response.write(opening + TOKEN)
                opening = b""
                await clock.next_step()
            await response.write_eof(opening + LAST + b"data: [DONE]\n\n")
        return response

    async def models(request):
        return web.json_response({"object": "list", "data": [{"id": "m", "object": "model"}]})

    app = web.Application(client_max_size=16 << 20)
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/health", models), web.get("/v1/models", models)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()


async def main():
    for port in filter(str.isdigit, sys.argv):
        await serve(int(port))
    print("listening", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
