"""A whole pystr engine. It says the last message back, louder.

warmroute run out=pystr:examples/shouting_engine.py
"""

import asyncio


async def generate(request):
    for word in str(request["messages"][-1]["content"]).upper().split():
        await asyncio.sleep(0.05)
        yield {"choices": [{"index": 0, "delta": {"content": f"{word}! "}}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
