"""A plan as a table, as JSON, and as the LLMDeployment of its best fleet."""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml

from warmroute.bench.columns import aligned
from warmroute.bench.planning import Plan, Sizing
from warmroute.engines.sim.estimates import GPUS_OF_A_NODE
from warmroute.spec.models import API_VERSION, KIND
from warmroute.spec.quantities import as_quantity

# The cache's size is an estimate, and vLLM does not start unless its longest context fits.
_SAFE_SHARE_OF_CACHE = 0.8


def table(plan: Plan, target: Mapping[str, float]) -> list[str]:
    rows = [["Each worker", "Workers", "For prefill", "GPUs", "Cost a month", "Hit rate", *target]]
    for fleet in plan.fleets:
        result = fleet.result
        assert result
        counts = (result.workers, result.prefill_workers, result.workers * fleet.design.setup.gpus)
        figures = [f"{result.figure(name):.3g} s" for name in target]
        rows.append(
            [str(fleet.design), *map(str, counts), f"{fleet.monthly_cost:,.0f}", f"{result.hit_rate:.0%}", *figures]
        )
    return list(aligned(rows))


def about_range(plan: Plan, error: float) -> Iterator[str]:
    if not plan.fleets:
        return
    design, (fewest, most) = plan.fleets[0].design, plan.worker_range
    assert fewest
    if most:
        counts = sorted({fewest, most})
        gpus = " to ".join(str(count * design.setup.gpus) for count in counts)
        costs = " to ".join(f"{design.monthly_cost(count):,.0f}" for count in counts)
        yield (
            f"Expect the first to need {gpus} GPU{'s' * (gpus != '1')}, for {costs} a month: "
            f"that is with workers up to {error:.0%} quicker or slower than assumed."
        )
    else:
        yield (
            f"The first needs {fewest * design.setup.gpus} GPUs if its workers are {error:.0%} quicker than assumed. "
            "If they are that much slower, more of them do not help: measure one before you buy."
        )


def conditions(fleet: Sizing) -> Iterator[str]:
    design = fleet.design
    if design.setup.is_fp8:
        yield "FP8 changes answers a little: check their quality, or plan with --precision native."
    if design.hardware.host_bytes:
        yield f"Each worker needs {as_quantity(design.hardware.host_bytes)} of host memory, which the cost leaves out."
    if design.setup.gpus > GPUS_OF_A_NODE:
        yield "Each worker spans nodes, which are taken to have RDMA between them."
    if design.has_pool:
        speed = design.hardware.link_bytes_per_s / 1e9
        yield f"The prefill pool is taken to have a link of {speed:g} GB/s, which needs RDMA."


def resource_yaml(fleet: Sizing, arguments: argparse.Namespace, longest_tokens: int) -> str:
    result = fleet.result
    assert result
    setup, hardware, model = fleet.design.setup, fleet.design.hardware, arguments.model
    nodes = -(-setup.gpus // GPUS_OF_A_NODE)
    flags = [f"--tensor-parallel-size={setup.gpus}"] * (nodes > 1)
    flags += ["--quantization=fp8"] * setup.quantizes_weights + ["--kv-cache-dtype=fp8"] * setup.is_fp8
    if (room := int(hardware.cache_tokens * _SAFE_SHARE_OF_CACHE)) < setup.shape.context_tokens:
        flags.append(f"--max-model-len={max(room, longest_tokens)}")
    flags += [f"--max-num-seqs={hardware.max_running}"] * (hardware.max_running != setup.gpu.max_running)
    flags += [f"--max-num-batched-tokens={hardware.max_batch_tokens}"] * (
        hardware.max_batch_tokens != setup.gpu.max_batch_tokens
    )
    spec: dict[str, Any] = {
        "model": str(Path(model).resolve()) if Path(model).is_dir() else model,
        "engineArgs": flags,
        "replicas": result.workers - result.prefill_workers,
        "worker": {"gpus": setup.gpus // nodes} | ({"nodes": nodes} if nodes > 1 else {}),
        "kvCache": hardware.host_bytes and {"hostMemory": as_quantity(hardware.host_bytes)},
        "prefill": result.prefill_workers and {"replicas": result.prefill_workers},
    }
    name = re.sub("[^a-z0-9]+", "-", Path(spec["model"]).name.lower()).lstrip("-0123456789")[:54].rstrip("-") or "model"
    given = {field: value for field, value in spec.items() if value}
    resource = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": given}
    comment = f"# Sized for {setup.gpu.name} GPUs. Where the cluster has several kinds, add worker.profile.\n"
    return comment + yaml.safe_dump(resource, sort_keys=False)


def as_json(plan: Plan, arguments: argparse.Namespace, notes: list[str], resource: str | None) -> str:
    report = {
        "version": 1,
        "simulated": True,
        "target": arguments.target,
        "fleets": list(map(_fleet_fields, plan.fleets)),
        "worker_range": plan.worker_range,
        "resource": resource and yaml.safe_load(resource),
        "obstacle": plan.obstacle or None,
        "notes": notes,
    }
    return msgspec.json.format(msgspec.json.encode(report)).decode()


def _fleet_fields(fleet: Sizing) -> dict[str, object]:
    assert fleet.result
    setup = fleet.design.setup
    return {
        "gpu": setup.gpu.name,
        "tensor_parallel_size": setup.gpus,
        "precision": "fp8" if setup.is_fp8 else "native",
        "gpus": setup.gpus * fleet.result.workers,
        "monthly_cost": fleet.monthly_cost,
        "result": fleet.result,
    }
