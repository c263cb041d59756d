"""What it costs in latency that the router weighs only a shortlist of a large fleet. Simulated."""

import argparse
import gc
from functools import partial

from warmroute.bench.results import Result, summarize
from warmroute.bench.simulator import VirtualFleet
from warmroute.bench.workloads import WORKLOADS, make_workload
from warmroute.engines.sim.scheduler import Hardware
from warmroute.routing.router import RoutingPolicy, cheapest


def run(policy: RoutingPolicy, name: str, arguments: argparse.Namespace) -> Result:
    speed = arguments.workers / 8
    requests = make_workload(name, arguments.requests, speed=speed, seed=arguments.seed)
    records = VirtualFleet(policy, [Hardware(block_size=256)] * arguments.workers, 0).run(requests)
    return summarize(records, policy="warmroute", workers=arguments.workers, speed=speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=192)
    parser.add_argument("--requests", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    arguments = parser.parse_args()
    gc.set_threshold(100_000)
    print("| Workload | Mean latency | p90 TTFT | Hit rate |")
    for name in arguments.only:
        # The router makes a shortlist for our own policy alone, and does not know it in this wrapping.
        short, whole = (run(policy, name, arguments) for policy in (cheapest, partial(cheapest)))
        ratios = short.latency_s.mean / whole.latency_s.mean, short.ttft_s.p90 / whole.ttft_s.p90
        print(
            f"| `{name}` | {ratios[0]:.2f} | {ratios[1]:.2f} | {short.hit_rate:.1%}, {whole.hit_rate:.1%} |", flush=True
        )


if __name__ == "__main__":
    main()
