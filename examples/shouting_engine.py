"""A whole pystr engine. It says the last message back, louder. Each word counts as a token.

warmroute run out=pystr:examples/shouting_engine.py
"""

import asyncio

# A file must honour or refuse whatever would change its answer.
REFUSED = ("tools", "functions", "logprobs", "min_tokens", "logit_bias", "bad_words", "allowed_token_ids")
CONSTRAINTS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")


async def generate(request):
    asked = [name for name in (*REFUSED, *CONSTRAINTS) if request.get(name)]
    if request.get("response_format", {}).get("type", "text") != "text":
        asked.append("response_format")
    if asked:
        message = f"this engine only shouts: leave {asked[0]} out"
        yield {"choices": [], "error": {"code": 400, "param": asked[0], "message": message}}
        return

    text = "".join(f"{word}! " for word in str(request["messages"][-1].get("content")).upper().split())
    stops = request.get("stop", [])
    for stop in [stops] if isinstance(stops, str) else stops:
        text = text.partition(stop)[0]
    words = text.replace(" ", " \n").splitlines()
    limit = request.get("max_completion_tokens") or request.get("max_tokens") or len(words)

    for word in words[:limit]:
        await asyncio.sleep(0.05)
        yield {"choices": [{"index": 0, "delta": {"content": word}}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "length" if limit < len(words) else "stop"}]}
