"""`warmroute run`: builds a frontend, a worker or both from the flags."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

import uvloop
from prometheus_client import REGISTRY

from warmroute.cli import child
from warmroute.cli.node import Api, Node, WorkerRole
from warmroute.cli.sockets import advertised_host, grpc_note, listen, local_endpoint
from warmroute.cli.terminal import say
from warmroute.discovery.registry import Registry
from warmroute.discovery.store import Store
from warmroute.engines.catalog import load_engine, resolve_engine
from warmroute.engines.engine import EngineDiedError, EngineSettings
from warmroute.frontend.api_keys import ApiKeys
from warmroute.frontend.fleet import Fleet
from warmroute.frontend.limits import Limits
from warmroute.frontend.metrics import FleetMetrics
from warmroute.frontend.tally import Tallies
from warmroute.protocol.endpoints import Endpoint, parse_etcd_endpoints
from warmroute.protocol.errors import SetupError, first_of
from warmroute.protocol.registration import ModelRecord, PoolName
from warmroute.spec.commands import API_KEYS_VARIABLE, POOL_KEY_VARIABLE, STUCK_TIMEOUT_S
from warmroute.spec.models import HTTP_PORT
from warmroute.worker.metrics import WorkerMetrics
from warmroute.worker.worker import Worker, new_worker_id

_POOL_SCHEME = "dyn://"
_VLLM_JSON_LOGS = ["--logging-config.formatter=json"]


def main(arguments: argparse.Namespace) -> None:
    parent = child.find_parent()
    arguments.input = arguments.input or "http"
    is_frontend = arguments.input == "http"
    pool = _pool(arguments)
    etcd = parse_etcd_endpoints(arguments.etcd) if pool and not parent else []
    engine_name = None if is_frontend and pool else resolve_engine(arguments.output, arguments.model)
    # With no pool, nobody else has to know the key.
    key = os.fsencode(os.environ.get(POOL_KEY_VARIABLE, "")) if pool else os.urandom(32)
    registry = (
        Registry(parent.store if parent else _etcd_store(etcd, arguments.etcd_credentials), pool, key) if pool else None
    )
    api_keys = ApiKeys(os.environ.get(API_KEYS_VARIABLE) if is_frontend else None)
    name = arguments.name or (_default_name(engine_name, arguments.model) if engine_name else arguments.model)

    with ExitStack() as cleanup:
        default_port = HTTP_PORT if is_frontend else 0
        http_port = default_port if arguments.http_port is None else arguments.http_port
        http_listener = (parent and parent.http_listener) or listen(arguments.host, http_port, "--http-port")
        http = local_endpoint(http_listener)
        grpc_listener = None
        if arguments.grpc_port is not None:
            grpc_listener = listen(arguments.host, arguments.grpc_port, "--grpc-port")
        grpc = grpc_note(grpc_listener)
        fleet = role = None
        if engine_name and name:
            logging_args = _VLLM_JSON_LOGS if engine_name == "vllm" and arguments.log_format == "json" else []
            settings = EngineSettings(arguments.model, name, [*logging_args, *arguments.engine_args], http.port)
            role = _worker_role(arguments, engine_name, settings, key, etcd, cleanup)
        if is_frontend:
            fleet = Fleet(key, arguments.router, Limits(), Tallies(REGISTRY))
            if name:
                fleet.add_model(name)
        if fleet:
            REGISTRY.register(FleetMetrics(fleet))
        elif role:
            REGISTRY.register(WorkerMetrics(role.worker, role.record.model_name))

        def on_ready() -> None:
            if parent:
                parent.report_ready()
            else:
                say(_start_line(arguments, engine_name, role, http) + grpc)

        api = Api(fleet, api_keys, arguments.allowed_origins or (), grpc_listener) if fleet else None
        node = Node(http_listener, REGISTRY, api, role, registry, arguments.drain_timeout)
        try:
            uvloop.run(node.run(on_ready))
        except* EngineDiedError as errors:
            raise SetupError(f"{first_of(errors)}: see the log above, then start the worker again") from errors


def _pool(arguments: argparse.Namespace) -> PoolName | None:
    joins, routes = (side.startswith(_POOL_SCHEME) for side in (arguments.input, arguments.output))
    if not joins and arguments.input != "http":
        raise SetupError(f"there is no input {arguments.input!r}: use in=http or in=dyn://NAME")
    if joins and routes:
        raise SetupError("in= and out= are both pools: a frontend has in=http, and a worker has an engine for out=")
    if routes and arguments.engine_args:
        raise SetupError("a frontend has no engine: give the arguments after -- to its workers")
    if joins and arguments.grpc_port is not None:
        raise SetupError("a worker serves no API: give --grpc-port, or its variable, to the frontend alone")
    if not joins and not routes:
        return None
    return PoolName.parse((arguments.input if joins else arguments.output).removeprefix(_POOL_SCHEME))


def _default_name(engine_name: str, model: str | None) -> str:
    if model and engine_name.startswith("pytok:") and Path(model).is_dir():
        return Path(model).resolve().name
    return model or engine_name


def _worker_role(
    arguments: argparse.Namespace,
    engine_name: str,
    settings: EngineSettings,
    key: bytes,
    etcd: list[Endpoint],
    cleanup: ExitStack,
) -> WorkerRole:
    host = "127.0.0.1" if arguments.input == "http" else arguments.host
    listener = listen(host, arguments.worker_port or 0, "--worker-port")
    if etcd:
        host = arguments.advertise_host or advertised_host(host, etcd[0])
    engine = load_engine(engine_name, settings)
    cleanup.callback(engine.close)
    worker_id = new_worker_id(os.environ.get(child.NAME_VARIABLE) or os.uname().nodename)
    worker = Worker(engine, worker_id, key, stuck_timeout_s=arguments.stuck_timeout or STUCK_TIMEOUT_S)
    record = ModelRecord(worker.id, host, local_endpoint(listener).port, settings.name, engine.card.digest())
    return WorkerRole(worker, listener, record)


def _etcd_store(endpoints: list[Endpoint], credentials: Path | None) -> Store:
    # gRPC is slow to import, and only etcd needs it.
    from warmroute.discovery.etcd import EtcdStore

    return EtcdStore(endpoints, credentials)


def _start_line(arguments: argparse.Namespace, engine_name: str | None, role: WorkerRole | None, http: Endpoint) -> str:
    if role is None:
        return f"Routing to {arguments.output} at {http}/v1"
    accelerator = role.worker.engine.accelerator
    what = f"{role.record.model_name} with {engine_name}" + (f" on {accelerator}" if accelerator else "")
    if arguments.input == "http":
        return f"Serving {what} at {http}/v1"
    return f"Serving {what} as worker {role.worker.id} of {arguments.input}, with metrics at {http}/metrics"
