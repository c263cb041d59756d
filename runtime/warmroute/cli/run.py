"""`warmroute run`: builds a frontend, a worker or both from the flags."""

import argparse
import logging
import os
import sys
from contextlib import ExitStack

import uvloop
from prometheus_client import REGISTRY, CollectorRegistry

from warmroute.cli import child
from warmroute.cli.exiting import discard_stdout
from warmroute.cli.inputs.job import JOB_LIMITS, run_job
from warmroute.cli.node import Node
from warmroute.cli.pool_engine import PoolEngine
from warmroute.cli.roles import Api, WorkerRole
from warmroute.cli.sockets import advertised_host, allow_many_connections, grpc_note, listen, local_endpoint
from warmroute.cli.terminal import say
from warmroute.cli.wiring import prepare_job, read_wiring
from warmroute.discovery.registry import Registry
from warmroute.engines.catalog import load_engine
from warmroute.engines.engine import Engine, EngineDiedError, EngineSettings
from warmroute.frontend.api_keys import ApiKeys
from warmroute.frontend.fleet import Fleet
from warmroute.frontend.limits import Limits
from warmroute.frontend.local_client import LocalClient
from warmroute.frontend.memory import freeze_start_up
from warmroute.frontend.metrics import FleetMetrics
from warmroute.frontend.tally import Tallies
from warmroute.protocol.endpoints import parse_etcd_endpoints
from warmroute.protocol.errors import SetupError, first_of
from warmroute.protocol.registration import ModelRecord, PoolName
from warmroute.spec.commands import API_KEYS_VARIABLE, POOL_KEY_VARIABLE, STUCK_TIMEOUT_S
from warmroute.spec.models import HTTP_PORT
from warmroute.worker.metrics import WorkerMetrics
from warmroute.worker.worker import Worker, new_worker_id

_VLLM_JSON_LOGS = ["--logging-config.formatter=json"]


def main(arguments: argparse.Namespace) -> None:
    with ExitStack() as cleanup:
        process = _Process(arguments, cleanup)
        try:
            status = process.do_job() if process.wiring.has_job else process.serve()
        except* (EngineDiedError, SetupError) as errors:
            # The engine's death is also why a job failed.
            if died := errors.subgroup(EngineDiedError):
                raise SetupError(f"{first_of(died)}: see the log above, then start the worker again") from errors
            raise first_of(errors) from None
        except* BrokenPipeError:
            # Whoever read the answer, such as `head`, has had enough.
            discard_stdout()
            status = 0
    sys.exit(status)


class _Process:
    def __init__(self, arguments: argparse.Namespace, cleanup: ExitStack) -> None:
        self._parent = child.find_parent()
        self.wiring = wiring = read_wiring(arguments)
        self._arguments = arguments
        self._cleanup = cleanup
        has_pool = wiring.joins or wiring.routes
        self._etcd = parse_etcd_endpoints(arguments.etcd) if has_pool and not self._parent else []
        # With no pool, nobody else has to know the key.
        self._key = os.fsencode(os.environ.get(POOL_KEY_VARIABLE, "")) if has_pool else os.urandom(32)
        self._joined, self._routed = (self._registry(pool) if pool else None for pool in (wiring.joins, wiring.routes))

    def serve(self) -> int:
        arguments, wiring, parent = self._arguments, self.wiring, self._parent
        api_keys = ApiKeys(None if wiring.joins else os.environ.get(API_KEYS_VARIABLE))
        port = (0 if wiring.joins else HTTP_PORT) if arguments.http_port is None else arguments.http_port
        http_listener = (parent and parent.http_listener) or listen(arguments.host, port, "--http-port")
        http = local_endpoint(http_listener)
        grpc_listener = (
            None if arguments.grpc_port is None else listen(arguments.host, arguments.grpc_port, "--grpc-port")
        )
        place = f" at {http}/v1{grpc_note(grpc_listener)}"
        role, api = self._worker_role(http.port), None
        name = role.record.model_name if role else wiring.name
        if role and wiring.joins:
            REGISTRY.register(WorkerMetrics(role.worker, role.record.model_name))
            place = f" as worker {role.worker.id} with metrics at {http}/metrics"
        else:
            api = Api(self._fleet(Limits(), REGISTRY), api_keys, arguments.allowed_origins or (), grpc_listener)
            REGISTRY.register(FleetMetrics(api.fleet))
            if name:
                api.fleet.add_model(name)
        node = Node(http_listener, REGISTRY, api, role, self._joined or self._routed, arguments.drain_timeout)
        allow_many_connections()
        freeze_start_up()
        uvloop.run(node.run(parent.report_ready if parent else lambda: say(self._start_line(name, role) + place)))
        return 0

    def do_job(self) -> int:
        job = prepare_job(self.wiring, self._arguments)
        if self._arguments.log_level == "info":
            # Workers that come and go are no news in the middle of a chat.
            logging.getLogger("warmroute").setLevel(logging.WARNING)
        role, fleet = self._worker_role(HTTP_PORT), self._fleet(JOB_LIMITS, CollectorRegistry())
        client = LocalClient(fleet, self.wiring.name, self._arguments.params or {})
        return uvloop.run(
            run_job(job, client, fleet, role, self._routed, lambda name: say(self._start_line(name, role)))
        )

    def _registry(self, pool: PoolName) -> Registry:
        if self._parent:
            return Registry(self._parent.store, pool, self._key)
        # gRPC is slow to import, and only etcd needs it.
        from warmroute.discovery.etcd import EtcdStore

        return Registry(EtcdStore(self._etcd, self._arguments.etcd_credentials), pool, self._key)

    def _fleet(self, limits: Limits, metrics: CollectorRegistry) -> Fleet:
        return Fleet(self._key, self._arguments.router, limits, Tallies(metrics))

    def _worker_role(self, http_port: int) -> WorkerRole | None:
        arguments, wiring = self._arguments, self.wiring
        if wiring.routes and not wiring.joins:
            return None
        host = arguments.host if wiring.joins else "127.0.0.1"
        listener = listen(host, arguments.worker_port or 0, "--worker-port")
        if self._etcd:
            host = arguments.advertise_host or advertised_host(host, self._etcd[0])
        engine = self._engine(http_port)
        self._cleanup.callback(engine.close)
        worker_id = new_worker_id(os.environ.get(child.NAME_VARIABLE) or os.uname().nodename)
        worker = Worker(engine, worker_id, self._key, stuck_timeout_s=arguments.stuck_timeout or STUCK_TIMEOUT_S)
        name = wiring.name or engine.model_name or wiring.output
        port = local_endpoint(listener).port
        return WorkerRole(
            worker, listener, ModelRecord(worker.id, host, port, name, engine.card.digest(), engine.aliases)
        )

    def _engine(self, http_port: int) -> Engine:
        arguments, output, name = self._arguments, self.wiring.output, self.wiring.name or ""
        if self._routed:
            return PoolEngine(self._fleet(Limits(), CollectorRegistry()), self._routed, name)
        logging_args = _VLLM_JSON_LOGS if output == "vllm" and arguments.log_format == "json" else []
        return load_engine(
            output, EngineSettings(arguments.model, name, [*logging_args, *arguments.engine_args], http_port)
        )

    def _start_line(self, name: str | None, role: WorkerRole | None) -> str:
        accelerator = role and role.worker.engine.accelerator
        engine = f"out={self.wiring.output}" + (f" on {accelerator}" if accelerator else "")
        return f"Serving {name or 'every model'} from {engine} to in={self.wiring.input}"
