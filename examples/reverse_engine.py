"""A whole pytok engine. It answers with the prompt's tokens, backwards.

warmroute run out=pytok:examples/reverse_engine.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio


async def generate(request):
    for token_id in reversed(request["token_ids"]):
        if token_id not in request["eos_token_ids"]:
            await asyncio.sleep(0.01)
            yield {"token_ids": [token_id]}
