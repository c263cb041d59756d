"""`warmroute up`: an LLMDeployment as a frontend and worker processes on this machine."""

import argparse
import asyncio
import json
import os
import secrets
import shlex
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from warmroute.cli import child
from warmroute.cli.arguments import build_parser
from warmroute.cli.exiting import stop_signals
from warmroute.cli.grammar import variable_of
from warmroute.cli.local_plan import cluster_only_fields, plain_environment, with_fixed_replicas, worker_devices
from warmroute.cli.sockets import grpc_note, listen, local_endpoint
from warmroute.cli.supervisor import Program, keep_running
from warmroute.cli.terminal import say
from warmroute.engines.catalog import prefetch_model, resolve_engine
from warmroute.engines.machine import visible_gpus
from warmroute.protocol.endpoints import Endpoint
from warmroute.protocol.errors import SetupError, first_of
from warmroute.spec.commands import (
    API_KEYS_VARIABLE,
    POOL_KEY_VARIABLE,
    engine_arguments,
    frontend_arguments,
    worker_arguments,
)
from warmroute.spec.files import read_resource
from warmroute.spec.models import Spec

_POOL = "local"
_PROGRESS_EVERY_S = 15


def main(arguments: argparse.Namespace) -> None:
    spec = with_fixed_replicas(read_resource(arguments.file).spec)
    engine = resolve_engine(spec.engine, spec.model)
    if not spec.replicas:
        raise SetupError(f"{arguments.file} has replicas: 0, so nothing would ever answer: set it to 1 or more")
    grpc_port = spec.frontend.grpc_port if arguments.grpc_port is None else arguments.grpc_port
    with (
        listen(arguments.host, arguments.http_port, "--http-port") as listener,
        nullcontext() if grpc_port is None else listen(arguments.host, grpc_port, "--grpc-port") as grpc_listener,
        tempfile.TemporaryDirectory(prefix="warmroute-") as folder,
    ):
        programs = _programs(spec, engine, listener, grpc_listener, folder, _log_settings(arguments))
        if ignored := cluster_only_fields(spec):
            say(f"Ignoring what only a cluster has: {', '.join(ignored)}")
        if unread := _unread_variables():
            say(f"Ignoring {', '.join(unread)}: set what a process needs in the file's frontend.env or worker.env")
        # The hub client reads its token and its cache from the environment, and the workers' may name them.
        os.environ.update({k: v for k, v in plain_environment(spec.worker).items() if k.startswith("HF_")})
        prefetch_model(engine, spec.model, engine_arguments(spec))
        say(f"Starting a frontend and {spec.replicas} {engine} worker{'s' if spec.replicas > 1 else ''}")
        grpc = grpc_note(grpc_listener)
        if grpc_listener:
            # gRPC cannot inherit a socket, so the frontend binds this port itself.
            grpc_listener.close()
        try:
            asyncio.run(_supervise(programs, spec, local_endpoint(listener), grpc))
        except* SetupError as errors:
            raise first_of(errors) from None


def _unread_variables() -> list[str]:
    """The settings of `run` in the environment, which neither `up` nor its processes get."""
    _, commands = build_parser()
    unread = {*map(variable_of, commands["run"].flags)} - {*map(variable_of, commands["up"].flags)}
    return sorted(unread & os.environ.keys())


def _log_settings(arguments: argparse.Namespace) -> dict[str, str]:
    return {"WARMROUTE_LOG_LEVEL": arguments.log_level, "WARMROUTE_LOG_FORMAT": arguments.log_format}


def _programs(
    spec: Spec,
    engine: str,
    listener: socket.socket,
    grpc_listener: socket.socket | None,
    folder: str,
    logs: dict[str, str],
) -> list[Program]:
    # WARMROUTE_HTTP_PORT and its kind were meant for `up`. The workers would fight over that port.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMROUTE_") or k == API_KEYS_VARIABLE}
    ours = {child.FOLDER_VARIABLE: folder, POOL_KEY_VARIABLE: secrets.token_hex(32), **logs}
    frontend_environment = inherited | ours | plain_environment(spec.frontend)
    frontend = frontend_arguments(spec, _POOL)
    if grpc_listener:
        host, port = grpc_listener.getsockname()[:2]
        frontend += [f"--host={host}", f"--grpc-port={port}"]
    programs = [Program("frontend", frontend, frontend_environment, listener)]
    gpus = visible_gpus()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for number, devices in enumerate(worker_devices(spec, engine, gpus)):
        # Workers that each took every core would slow one another many times over.
        environment = {"OMP_NUM_THREADS": str(max(1, cores // spec.replicas))} | inherited | ours
        environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        command = worker_arguments(spec, _POOL, engine=engine, gpus=len(devices))
        programs.append(Program(f"worker-{number}", command, environment | plain_environment(spec.worker)))
    return programs


async def _supervise(programs: Sequence[Program], spec: Spec, endpoint: Endpoint, grpc: str) -> None:
    stop = asyncio.Event()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    ready = {program.name: asyncio.Event() for program in programs}
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_running(program, ready[program.name])) for program in programs]
        tasks.append(group.create_task(_report_progress(ready, spec, endpoint, grpc)))
        await stop.wait()
        for task in tasks:
            task.cancel()
        say("Stopping")


async def _report_progress(ready: dict[str, asyncio.Event], spec: Spec, endpoint: Endpoint, grpc: str) -> None:
    started = time.monotonic()
    for event in ready.values():
        while not event.is_set():
            try:
                await asyncio.wait_for(event.wait(), _PROGRESS_EVERY_S)
            except TimeoutError:
                waiting = ", ".join(name for name, other in ready.items() if not other.is_set())
                say(f"Still loading after {time.monotonic() - started:.0f} s: {waiting}")
    # A worker is ready once it has registered, a moment before the frontend has connected to it.
    while await asyncio.to_thread(_connected_workers, endpoint) < spec.replicas:
        await asyncio.sleep(0.1)
    say(f"Ready after {time.monotonic() - started:.0f} s at {endpoint}/v1{grpc}. Ctrl-C stops it. Try:")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = json.dumps({"model": spec.client_model_name, "messages": messages, "max_tokens": 64})
    words = ["curl", f"{endpoint}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    needs_key = API_KEYS_VARIABLE in os.environ | plain_environment(spec.frontend)
    print(shlex.join(words) + (' -H "Authorization: Bearer $API_KEY"' if needs_key else ""), flush=True)


def _connected_workers(endpoint: Endpoint) -> float:
    try:
        with closing(HTTPConnection(endpoint.host, endpoint.port, timeout=2)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
    except OSError:
        return 0
    return sum(sample.value for family in families if family.name == "warmroute_workers" for sample in family.samples)
