"""An engine file for a byte-level tokenizer. Its tokens and their logprobs depend on nothing but the context.

SIGUSR1 makes it stop answering, while its process lives on.
"""

import asyncio
import signal
import zlib

ENGINE_INFO = {"takes_cache_salt": True}
STEP_S = 0.02
# No two have the same first byte, so that the end of a context says how to finish its character.
CHARACTERS = [character.encode() for character in "ab é€😀"]
is_stuck = False


def next_token(context):
    tail = bytes(token % 256 for token in context[-32:])
    roll = zlib.crc32(tail, len(context))
    rests = [each[size] for each in CHARACTERS for size in range(1, len(each)) if tail.endswith(each[:size])]
    return rests[0] if rests else CHARACTERS[(roll >> 8) % len(CHARACTERS)][0], -(roll % 100) / 64


async def generate(request):
    context = list(request["token_ids"])
    while True:
        await asyncio.sleep(STEP_S)
        if not is_stuck:
            token, logprob = next_token(context)
            context.append(token)
            yield {"token_ids": [token], "log_probs": [logprob]}


def get_stuck(*_):
    global is_stuck
    is_stuck = True


signal.signal(signal.SIGUSR1, get_stuck)
