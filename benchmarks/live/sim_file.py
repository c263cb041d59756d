"""The sim engine as a `pytok` file. Behind Dynamo, dynamo_worker.py serves these same functions."""

import asyncio
import sys
from contextlib import aclosing

import msgspec

from warmroute.engines.engine import EngineSettings
from warmroute.engines.sim.engine import SimEngine
from warmroute.protocol.requests import Stopping, TokenRequest

MODEL = sys.argv[sys.argv.index("--model-path") + 1]
engine = SimEngine(EngineSettings(MODEL, "m", [argument for argument in sys.argv if "=" in argument]))
ENGINE_INFO = {name: getattr(engine.info, name) for name in ("block_size", "total_blocks", "max_running")}


async def generate(request):
    stopping = Stopping(request["stop_conditions"]["max_tokens"], ignore_eos=True)
    async with aclosing(engine.generate(TokenRequest(request["token_ids"], stopping))) as outputs:
        async for output in outputs:
            yield {"token_ids": output.token_ids, "cached_tokens": output.cached_tokens}


async def kv_events():
    steps = asyncio.Queue()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(engine.run(steps.put_nowait))
        while True:
            for event in await steps.get():
                yield msgspec.to_builtins(event, enc_hook=list)
