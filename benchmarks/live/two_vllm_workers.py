"""Conversations that two real vLLM workers' caches just hold between them, under our policy and round-robin."""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

from e2e.harness.api import client, total, user
from e2e.harness.engines import ENGINE_ENV, VLLM_ARGS, download_model, ensure_engine_environment
from e2e.harness.kubectl import llm_deployment
from e2e.harness.processes import Processes
from warmroute.bench.results import Spread

# They end at about 1,050 tokens each, and a worker's cache holds 5,824.
CONVERSATIONS, TURNS, OPENING_WORDS, TURN_WORDS, ANSWER_TOKENS = 10, 6, 700, 30, 16
CLIENTS = 2
WORDS = ["river", "stone", "market", "light", "window", "garden", "paper", "winter", "music", "bridge", "salt", "horse"]


def take_turn(chat, messages):
    """Adds the answer, and returns the time to its first token."""
    started, first_token_s, text = time.monotonic(), None, ""
    options = {"temperature": 0, "max_tokens": ANSWER_TOKENS, "extra_body": {"ignore_eos": True}}
    for chunk in chat.create(model="m", messages=messages, stream=True, **options):
        first_token_s = first_token_s or time.monotonic() - started
        text += chunk.choices[0].delta.content or ""
    messages.append({"role": "assistant", "content": text})
    return first_token_s


def converse(url):
    random, times = Random(0), []
    conversations = [[] for _ in range(CONVERSATIONS)]
    with ThreadPoolExecutor(CLIENTS) as clients:
        for words in [OPENING_WORDS] + [TURN_WORDS] * (TURNS - 1):
            random.shuffle(conversations)
            for messages in conversations:
                messages.append(user(" ".join(random.choices(WORDS, k=words))))
            times += clients.map(partial(take_turn, client(url).chat.completions), conversations)
    return Spread.of(times)


def main():
    python, model = ensure_engine_environment() / "bin/python", download_model()
    for policy in ("kv", "round-robin"):
        spec = {"servedModelName": "m", "engine": "vllm", "engineArgs": VLLM_ARGS, "router": {"policy": policy}}
        with tempfile.TemporaryDirectory() as temporary, Processes(folder := Path(temporary)) as processes:
            (folder / "chat.json").write_text(json.dumps(llm_deployment("chat", model=str(model), replicas=2, **spec)))
            up = processes.warmroute("up", folder / "chat.json", "--http-port=0", python=python, env=ENGINE_ENV)
            ttft = converse(url := up.url(600))
            prompt, cached, predicted = (
                total(url, f"warmroute_{name}_tokens_total") for name in ("prompt", "cached", "predicted_cached")
            )
        print(f"{policy}: hit rate {cached / prompt:.1%}; {predicted:.0f} tokens predicted, {cached:.0f} counted")
        print(f"  TTFT: mean {ttft.mean:.2f} s, p50 {ttft.p50:.2f} s, p90 {ttft.p90:.2f} s", flush=True)


if __name__ == "__main__":
    main()
