"""Runs each load against each frontend in turn, several times over, and compares within each round."""

import argparse
import asyncio
import gc
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import psutil
import uvloop

from benchmarks.live.dynamo_fleet import isolate
from benchmarks.live.frontend_cost import chats, fleets, loads
from e2e.harness.processes import Processes

SYSTEMS = {
    "warmroute": fleets.start_warmroute,
    # On the Python that runs this, whatever its build.
    "warmroute-here": partial(fleets.start_warmroute, python=sys.executable),
    "vllm-router": fleets.start_vllm_router,
    "dynamo": fleets.start_dynamo,
    "direct": fleets.start_direct,
}
PEERS = {"vllm-router", "dynamo", "baseline"}
COMPARED = ("a token", "workers", "a chat", "p99, ms", "idle: MB")
TTFT = "first tokens"
# Its engines send no KV events, which is all one to a proxy.
NO_EVENTS = "no-events"


def chat_loads(tokens, count):
    edited = partial(loads.edited_chats, tokens=tokens, count=count)
    return {
        f"unique chats of {tokens}": partial(loads.unique_chats, tokens=tokens, count=count),
        "a turn added": partial(edited, edit=chats.with_turn_added),
        "the last turn changed": partial(edited, edit=chats.with_last_turn_changed),
    }


# Workers, the milliseconds of an engine step, and the loads. Steps are such that two cores can carry every frontend.
SIZES = {
    "usual": (8, 40, {
        "64 streams": partial(loads.stream_tokens, count=64),
        "256 streams": partial(loads.stream_tokens, count=256),
        **chat_loads(6000, 200),
        TTFT: partial(loads.first_tokens, streams=96, tokens=6000, count=300, per_s=40),
    }),
    "long-chats": (8, 40, chat_loads(60_000, 40)),
    NO_EVENTS: (8, 40, {
        "new connections": partial(loads.unique_chats, tokens=6000, count=200, messages=21, reconnects=True),
    }),
    "flat-out": (1, 10, {"256 streams": partial(loads.stream_tokens, count=256)}),
}  # fmt: skip


async def wait_until_it_answers(fleet):
    async with asyncio.timeout(120):
        while True:
            with suppress(OSError, AssertionError):
                return await loads.unique_chats(fleet, tokens=100, count=1)
            await asyncio.sleep(1)


def measure(size, arguments):
    workers, step_ms, size_loads = SIZES[size]
    figures = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as temporary, Processes(folder := Path(temporary)) as processes:
        model = fleets.make_model(folder / "model")
        names = [name for name in arguments.only if size == "usual" or name not in ("direct", "warmroute-here")]
        options = {"has_events": False} if size == NO_EVENTS else {}
        names = [name for name in names if not options or name != "vllm-router"]
        started = {name: SYSTEMS[name](processes, folder, model, workers, step_ms, **options) for name in names}
        for fleet in started.values():
            uvloop.run(wait_until_it_answers(fleet))
        time.sleep(3 + workers / 4)
        for name, fleet in started.items():
            if name != "direct":
                figures["idle: MB"][name].append(fleet.memory_mb())
            # Fills the engines' caches, so that they evict too.
            uvloop.run(loads.unique_chats(fleet, tokens=6000, count=25 * workers))
        for _ in range(arguments.runs):
            for load_name, load in size_loads.items():
                for name, fleet in started.items():
                    if (name != "direct" or load_name == TTFT) and arguments.load in load_name:
                        for figure, value in uvloop.run(load(fleet)).items():
                            figures[f"{load_name}: {figure}"][name].append(value)
    print(f"\n{size}: {workers} workers, steps of {step_ms} ms")
    for figure, systems in figures.items():
        print(figure, *(f"{name} {statistics.median(runs):.2f}" for name, runs in systems.items()), sep=" | ")
        for ours, peer in product(sorted(systems.keys() - PEERS - {"direct"}), sorted(systems.keys() & PEERS)):
            if figure.endswith(COMPARED):
                print(f"    {ours} / {peer}:", ratios(systems[ours], systems[peer]), flush=True)


def ratios(ours, theirs):
    """The machine's speed drifts, so each is of two runs that were seconds apart."""
    each = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(each):.2f} at the median, from {min(each):.2f} to {max(each):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--only", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--load", default="", help="only the loads with this in their name")
    parser.add_argument("--baseline", type=Path, help="another checkout of warmroute, to run as one more peer")
    arguments = parser.parse_args()
    if arguments.baseline:
        SYSTEMS["baseline"] = partial(fleets.start_warmroute, checkout=arguments.baseline.resolve())
        arguments.only = list(dict.fromkeys([*arguments.only, "baseline"]))
    fleets.download_all()
    isolate()
    psutil.Process().cpu_affinity([fleets.OTHER_CORE])
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    # A collection in the client would count as the frontend's delay.
    gc.disable()
    for size in arguments.sizes:
        measure(size, arguments)


if __name__ == "__main__":
    main()
