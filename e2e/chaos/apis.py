"""The requests of the load, on every API, and each API's answer in a form that can be compared."""

from dataclasses import dataclass
from itertools import cycle

from runtime_tests.support.answers import join_chunks

PROMPT_MARK = "private words"
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
GENERATE, GENERATE_STREAM = (f"/fmaas.GenerationService/{name}" for name in ("Generate", "GenerateStream"))
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
GRPC_ROUTES = (GENERATE, GENERATE_STREAM)
GENERATING_ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, *GRPC_ROUTES)
POOLING_ROUTES = (EMBEDDINGS, RERANK)
# The first three are for the engine file's characters, and the last is one of the sim engine's words.
_STOPS = ([], ["€😀€"], ["a b", "éé"], ["queue w"])


@dataclass(frozen=True)
class Request:
    """One call. For gRPC, `body` is the message as a dict."""

    route: str
    model: str
    body: dict


def make_requests(dice, models, embedder):
    """Each route gets each of the models, of which there may be up to five."""
    routes = [*(CHAT, COMPLETIONS, RESPONSES, MESSAGES, COMPLETIONS) * 6, *GRPC_ROUTES * 5]
    turns = {route: cycle(models) for route in routes}
    for number, route in enumerate(routes + [*POOLING_ROUTES] * 2 * bool(embedder)):
        text = f"{PROMPT_MARK} {number} " * dice.randint(1, 20)
        if route in POOLING_ROUTES:
            texts = [f"{text} {word}" for word in ("warm", "cold", "a quick route")]
            body = {"input": texts} if route == EMBEDDINGS else {"query": "a warm route", "documents": texts}
            yield Request(route, embedder, body | {"model": embedder})
        else:
            model = next(turns[route])
            yield Request(route, model, _generation_body(route, model, text, dice, is_streamed=number % 4 > 0))


def _generation_body(route, model, text, dice, *, is_streamed):
    max_tokens, stop, messages = dice.randint(16, 90), dice.choice(_STOPS), [{"role": "user", "content": text}]
    if route in GRPC_ROUTES:
        stopping = {"max_new_tokens": max_tokens, "stop_sequences": stop}
        params = {"stopping": stopping, "response": {"generated_tokens": True, "token_logprobs": True}}
        inputs = (
            {"requests": [{"text": text}, {"text": text[1:]}]} if route == GENERATE else {"request": {"text": text}}
        )
        return {"model_id": model, "params": params, **inputs}
    body = {"model": model, "stream": is_streamed}
    if route == RESPONSES:
        return body | {"input": text, "max_output_tokens": max_tokens}
    if route == MESSAGES:
        return body | {"messages": messages, "max_tokens": max_tokens, "stop_sequences": stop}
    body |= {"max_tokens": max_tokens, "n": dice.choice([1, 1, 2]), "stop": stop}
    body |= {"stream_options": {"include_usage": True}}
    return body | ({"messages": messages, "logprobs": True} if route == CHAT else {"prompt": text, "logprobs": 0})


def read_whole(route, reply):
    """Leaves out ids, times and cache hits."""
    if route == RESPONSES:
        text = "".join(part["text"] for item in reply["output"] for part in item["content"])
        return text, reply["status"], reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]
    if route == MESSAGES:
        text, usage = "".join(block["text"] for block in reply["content"]), reply["usage"]
        prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
        return text, reply["stop_reason"], reply["stop_sequence"], prompt_tokens, usage["output_tokens"]
    if route in POOLING_ROUTES:
        return reply["data" if route == EMBEDDINGS else "results"], reply["usage"]
    return join_chunks([reply])


def read_stream(route, events):
    """Gives what `read_whole` does. It fails on a stream that has not ended as its API ends one."""
    if route == RESPONSES:
        assert events[-1]["type"] in ("response.completed", "response.incomplete"), events[-1]
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        answer = read_whole(route, events[-1]["response"])
        assert answer[0] == "".join(each["delta"] for each in events if each["type"] == "response.output_text.delta")
        return answer
    if route == MESSAGES:
        assert events[-1]["type"] == "message_stop", events[-1]
        content = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        return read_whole(route, {"content": content, "usage": events[-2]["usage"], **events[-2]["delta"]})
    assert events[-1] == "[DONE]", events[-1]
    return join_chunks(events[:-1])
