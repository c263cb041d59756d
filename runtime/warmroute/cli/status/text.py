"""A snapshot as lines for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from msgspec.structs import astuple

from warmroute.bench.columns import aligned
from warmroute.cli.status.snapshot import Gateway, Model, Resource, Snapshot, Traffic, Worker
from warmroute.observability.logs import printable

_HEADINGS = ("WORKER", "STATE", "RUNNING", "WAITING", "KV USED", "KV FILLED", "HIT RATE", "PREDICTED")


def status_lines(snapshot: Snapshot) -> list[str]:
    facts = list(_facts(snapshot))
    width = max(len(label) for label, _ in facts)
    lines = [f"{label:{width}}  {text}" for label, text in facts]
    for model in snapshot.models:
        lines += ["", *_model_lines(model)]
    if snapshot.errors_without_model:
        lines += ["", f"Refused in the last minute, with no model: {_by_status(snapshot.errors_without_model)}"]
    if snapshot.gateway:
        lines += _gateway_lines(snapshot.gateway)
    elif not snapshot.models and not snapshot.resource:
        lines += ["", "No worker has registered yet."]
    return [printable(line) for line in lines]


def _facts(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    if not (resource := snapshot.resource):
        yield "Gateway" if snapshot.gateway else "Frontend", snapshot.frontends[0].name
        return
    yield "Resource", f"{resource.namespace}/{resource.name}"
    yield from _conditions(resource)
    if not snapshot.gateway:
        yield from _scaling(snapshot, resource)
    missing = [frontend for frontend in snapshot.frontends if frontend.error]
    answered = f"{len(snapshot.frontends) - len(missing)} of {len(snapshot.frontends)} answered"
    yield "Pods" if snapshot.gateway else "Frontends", answered
    for frontend in missing:
        yield "", f"without {frontend.name}: {frontend.error}"


def _scaling(snapshot: Snapshot, resource: Resource) -> Iterator[tuple[str, str]]:
    owner = "not autoscaled"
    if resource.max_workers is not None:
        owner = f"autoscaled between {resource.min_workers} and {resource.max_workers}"
    yield "Workers", f"{resource.ready_workers} of {resource.desired_workers} ready, {owner}"
    if last := resource.last_scale:
        yield "Last scaled", f"{last.before} to {last.after}, {_ago(snapshot.time - last.time)}: {last.reason}"
    else:
        yield "Last scaled", "never"
    for number, each in enumerate(resource.starting):
        yield "" if number else "Starting", f"{each.pod}: {each.start}"
    if resource.last_start:
        yield "Last start", str(resource.last_start.start)


def _conditions(resource: Resource) -> Iterator[tuple[str, str]]:
    if not resource.conditions:
        yield "Ready", "unknown: no operator has seen it yet"
    for condition in resource.conditions:
        if condition.type == "Ready":
            yield "Ready", f"{'yes' if condition.status == 'True' else 'no'} ({condition.reason})"
        # Reconciling and Stalled are for tools, and say the same again.
        elif condition.status == "True" and condition.type in ("Progressing", "Degraded"):
            yield condition.type, f"{condition.reason}: {condition.message}"


def _ago(age: timedelta) -> str:
    # The operator's clock may be ahead of this one.
    seconds = max(0, int(age.total_seconds()))
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size} {unit} ago"
    return f"{seconds} s ago"


def _gateway_lines(gateway: Gateway) -> Iterator[str]:
    yield from (f"Problem: {problem}" for problem in gateway.problems)
    yield from (f"Warning: {warning}" for warning in gateway.warnings)
    rows = [
        (
            each.name,
            printable(", ".join(each.models)),
            each.error or ("serving" if each.workers else "no worker"),
            str(each.workers),
        )
        for each in gateway.deployments
    ]
    yield ""
    yield from aligned([("DEPLOYMENT", "MODELS", "STATE", "WORKERS"), *rows], names=3) if rows else ["No deployment."]
    yield ""
    yield "Usage since the gateway's pods started" + (":" if gateway.usage else ": none.")
    if gateway.usage:
        counts = [
            (team or "-", printable(model), *map(str, rest)) for team, model, *rest in map(astuple, gateway.usage)
        ]
        yield from aligned(
            [("TEAM", "MODEL", "REQUESTS", "GOT 429", "PROMPT", "CACHED", "COMPLETION"), *counts], names=2
        )


def _model_lines(model: Model) -> Iterator[str]:
    count, requests = len(model.workers), sum(worker.running + worker.waiting for worker in model.workers)
    load = f"{requests} on {count} worker{'s' * (count > 1)}" if count else "no worker is connected"
    yield f"Model {model.name}: {model.queued} queued, {load}"
    if model.traffic:
        yield from _traffic_lines(model.traffic)
    if any(tokens for tier, tokens in model.cached_tokens.items() if tier != "gpu"):
        yield f"Cached prompt tokens: {_shares(model.cached_tokens)}"
    if any(model.uncached_tokens.values()):
        yield f"Uncached prompt tokens: {_shares(model.uncached_tokens)}"
    if model.adapters:
        yield f"Adapters: {sum(each.state == 'Ready' for each in model.adapters)} of {len(model.adapters)} ready"
    for each in model.adapters:
        if each.state in ("Loading", "Failed"):
            yield f"  {each.source.name}: {each.error or 'loading'}"
    if model.workers:
        yield from aligned([_HEADINGS, *map(_row, model.workers)], names=2)


def _traffic_lines(traffic: Traffic) -> Iterator[str]:
    if traffic.requests:
        yield (
            f"Last minute: {_rate(traffic.requests_per_s)} requests/s, {_rate(traffic.prompt_tokens_per_s)} prompt "
            f"tokens/s, {_rate(traffic.output_tokens_per_s)} output tokens/s"
        )
    else:
        yield "Last minute: no request has ended"
    if ttft_s := traffic.ttft_s:
        yield f"Time to first token: p50 {_time(ttft_s.p50)}, p90 {_time(ttft_s.p90)}, p99 {_time(ttft_s.p99)}"
    if traffic.requests:
        errors = f"Errors: {sum(traffic.errors.values()):,} of {traffic.requests:,} requests"
        errors += f" ({_by_status(traffic.errors)})" if traffic.errors else ""
        yield errors + (f", and {traffic.abandoned:,} whose client left" if traffic.abandoned else "")


def _by_status(errors: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} got {status}" for status, count in errors.items())


def _rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 10 else f"{per_s:.2g}"


def _time(seconds: float) -> str:
    return f"{seconds:g} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _shares(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{tokens / sum(counts.values()):.0%} {name.replace('_', ' ')}" for name, tokens in counts.items())


def _row(worker: Worker) -> Sequence[str]:
    shares = (worker.kv_usage, worker.kv_fill, worker.hit_rate, worker.predicted_hit_rate)
    return (
        printable(worker.id),
        worker.state + " (prefill)" * (worker.role == "prefill"),
        f"{worker.running}/{worker.max_running}",
        str(worker.waiting),
        *("-" if share is None else f"{share:.0%}" for share in shares),
    )
