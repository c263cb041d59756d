"""`warmroute run`: builds a frontend, a worker or both from the flags."""

import argparse
import asyncio
import logging
import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

import uvloop
from prometheus_client import REGISTRY, CollectorRegistry

from warmroute.cli import access
from warmroute.cli.listening import open_http
from warmroute.cli.wiring import prepare_job, read_wiring
from warmroute.discovery.registry import LEASE_TTL_S, Registry
from warmroute.engines.cache_volume import keep_kernels_on, prepare_cache_volume
from warmroute.engines.catalog import kind_of, load_engine, run_member
from warmroute.engines.check import check_engine
from warmroute.engines.engine import Engine, EngineDiedError, EngineSettings, Node
from warmroute.engines.start_timer import START
from warmroute.frontend.adapters import AdapterFile
from warmroute.frontend.auth import ApiKeys
from warmroute.frontend.frontend import Frontend
from warmroute.frontend.isolation import freeze_start_up
from warmroute.frontend.settings import FrontendSettings
from warmroute.local import child
from warmroute.local.client import LocalClient
from warmroute.local.crash_loop import refuse_waiting_requests
from warmroute.local.inputs.job import JOB_SETTINGS, run_job
from warmroute.local.pool_engine import PoolEngine
from warmroute.observability.background_log import writing_in_background
from warmroute.observability.logs import say
from warmroute.observability.records import is_logged
from warmroute.observability.traces import find_collector, tracing
from warmroute.protocol.endpoints import parse_etcd_endpoints
from warmroute.protocol.errors import SetupError, first_of
from warmroute.protocol.registration import ModelRecord, PoolName
from warmroute.serving.exiting import discard_stdout
from warmroute.serving.group import gather_members, join_leader
from warmroute.serving.process import FrontendProcess, ListeningWorker, ServerProcess, WorkerProcess
from warmroute.serving.sockets import (
    admin_note,
    advertised_host,
    allow_many_connections,
    grpc_note,
    listen,
    local_endpoint,
)
from warmroute.serving.starting import answering_while_loading, logging_the_start
from warmroute.spec.adapters import ADAPTER_ENGINES, ENABLE_LORA_FLAG
from warmroute.spec.commands import CACHE_VOLUME_VARIABLE, DRAIN_TIMEOUT_S, STUCK_TIMEOUT_S
from warmroute.spec.engine_flags import engine_words
from warmroute.spec.models import VLLM_KEY_VARIABLE
from warmroute.spec.nodes import GROUP_PORT, check_group_settings
from warmroute.spec.pools import HTTP_PORT
from warmroute.spec.prefill import check_role_settings
from warmroute.worker.settings import WorkerSettings
from warmroute.worker.worker import WorkerServer, new_worker_id

_VLLM_JSON_LOGS = ["--logging-config.formatter=json"]


def main(arguments: argparse.Namespace) -> None:
    with ExitStack() as cleanup:
        process = _RunCommand(arguments, cleanup)
        if folder := os.environ.get(CACHE_VOLUME_VARIABLE):
            prepare_cache_volume(Path(folder))
            keep_kernels_on(Path(folder), os.environ)
        if arguments.check:
            process.check()
            return
        if arguments.leader:
            process.serve_as_member()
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


class _RunCommand:
    """Checks the flags of one `warmroute run`, and builds what they ask for."""

    def __init__(self, arguments: argparse.Namespace, cleanup: ExitStack) -> None:
        self._parent = child.find_parent()
        self.wiring = wiring = read_wiring(arguments)
        self._arguments = arguments
        self._cleanup = cleanup
        self._nodes: int = arguments.nodes or 1
        # An engine stays tied to the first loop that it is used on, so its start and its work have the same one.
        self._loop = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        has_pool = wiring.joins or wiring.routes
        self._etcd = parse_etcd_endpoints(arguments.etcd) if has_pool and not self._parent else []
        # With no pool, nobody else has to know the key.
        self._key = access.pool_key(self._pool_hosts()) if has_pool else os.urandom(32)
        self._refuse_idle_flags()
        try:
            self._engine_args = engine_words(arguments.engine_args, wiring.output, arguments.model)
            if self._nodes > 1:
                check_group_settings(wiring.output, self._engine_args)
            if arguments.role:
                check_role_settings(wiring.output)
        except ValueError as error:
            raise SetupError(str(error)) from None
        self._start_tracing()
        self._joined, self._routed = (self._registry(pool) if pool else None for pool in (wiring.joins, wiring.routes))

    def check(self) -> None:
        wiring = self.wiring
        if wiring.routes:
            raise SetupError("--check is about an engine, and out= names a pool: run it with a worker's flags")
        self._api_keys()
        settings = EngineSettings(
            self._arguments.model, wiring.name or "", self._engine_args, role=self._arguments.role
        )
        check_engine(wiring.output, settings)
        say(f"Found nothing wrong with out={wiring.output}, as far as can be told without loading the model")

    def serve(self) -> int:
        arguments, wiring, parent = self._arguments, self.wiring, self._parent
        api_keys = self._api_keys()
        port = (0 if wiring.joins else HTTP_PORT) if arguments.http_port is None else arguments.http_port
        settings = open_http(arguments, parent, port, needs_key=api_keys.are_needed)
        http = local_endpoint(settings.listener)
        grpc_listener = (
            None if arguments.grpc_port is None else listen(arguments.host, arguments.grpc_port, "--grpc-port")
        )
        place = f" at {http}/v1{grpc_note(grpc_listener)}"
        taken_names = [wiring.name or "", *(arguments.aliases or ())]
        adapter_file = AdapterFile(arguments.adapters_file, taken_names) if arguments.adapters_file else None
        if wiring.joins or not wiring.routes:
            self._cleanup.enter_context(logging_the_start())
        with ExitStack() as loading:
            if wiring.joins and (admin := settings.admin_listener):
                loading.enter_context(answering_while_loading(admin, settings.admin_hosts, wiring.name or ""))
            local = self._local_worker(http.port)
        name, timeout_s = local.record.model_name if local else wiring.name, arguments.drain_timeout
        if timeout_s is None:
            timeout_s = DRAIN_TIMEOUT_S["worker" if wiring.joins else "frontend"]
        process: ServerProcess
        if local and self._joined:
            place = f" as worker {local.worker.id} with metrics at {http}/metrics"
            process = WorkerProcess(settings, REGISTRY, timeout_s, local, self._joined)
        else:
            limits = FrontendSettings(
                queue_depth=arguments.max_queued_requests or FrontendSettings.queue_depth,
                memory_bytes=(arguments.request_memory or 0) << 20 or FrontendSettings.memory_bytes,
                request_log=arguments.request_log,
                registration_s=LEASE_TTL_S if self._etcd and not arguments.single_model else 0,
            )
            frontend = self._frontend(limits, REGISTRY, api_keys)
            if name:
                frontend.models.add(name, arguments.aliases or ())
                frontend.own_model = name
                frontend.adapter_file = adapter_file
            if parent:
                call_soon = self._loop.get_loop().call_soon_threadsafe
                parent.on_crash_loop.append(lambda: call_soon(refuse_waiting_requests, frontend))
            workers, awaited = self._workers(local), parent.awaited_workers if parent else 0
            process = FrontendProcess(settings, REGISTRY, timeout_s, frontend, workers, grpc_listener, awaited)
        line = self._start_line(name, local) + place + admin_note(settings.admin_listener)
        task = local.worker.engine.card.tasks[0] if local else "generate"
        if not wiring.joins:
            self._cleanup.enter_context(writing_in_background())
        allow_many_connections()
        freeze_start_up()
        with self._loop:
            self._loop.run(process.run(partial(parent.report_ready, task) if parent else lambda: say(line)))
        return 0

    def serve_as_member(self) -> NoReturn:
        arguments = self._arguments
        group = join_leader(arguments.leader, arguments.group_port or GROUP_PORT, self._nodes, self._key)
        say(f"Running node {group.node.rank} of the worker at {arguments.leader}")
        if self._parent:
            self._parent.report_ready()
        group.lend(partial(run_member, self.wiring.output, self._engine_settings(0, group.node, group.node.own_host)))

    def do_job(self) -> int:
        job = prepare_job(self.wiring, self._arguments)
        if self._arguments.log_level == "info":
            # Workers that come and go are no news in the middle of a chat.
            logging.getLogger("warmroute").setLevel(logging.WARNING)
        local, frontend = self._local_worker(HTTP_PORT), self._frontend(JOB_SETTINGS, CollectorRegistry())
        client = LocalClient(frontend, self.wiring.name, self._arguments.params or {})
        with self._loop:
            return self._loop.run(
                run_job(job, client, frontend, self._workers(local), lambda name: say(self._start_line(name, local)))
            )

    def _start_tracing(self) -> None:
        try:
            if collector := find_collector():
                service = "warmroute-worker" if self.wiring.joins else "warmroute-frontend"
                self._cleanup.enter_context(tracing(collector, service))
        except ValueError as error:
            raise SetupError(f"cannot trace: {error}") from None

    def _workers(self, local: ListeningWorker | None) -> Registry | ListeningWorker:
        workers = local or self._routed
        assert workers, "out= names an engine or a pool"
        return workers

    def _pool_hosts(self) -> list[str | None]:
        arguments = self._arguments
        listened = [] if self.wiring.has_job else [arguments.host, arguments.advertise_host, arguments.leader]
        return [*listened, *(endpoint.host for endpoint in self._etcd)]

    def _refuse_idle_flags(self) -> None:
        arguments, wiring = self._arguments, self.wiring
        is_frontend = wiring.input == "http"
        for flag, value, is_used, user in (
            ("--admin-port", arguments.admin_port, not wiring.has_job, "in=http and in=dyn://NAME"),
            ("--api-keys-file", arguments.api_keys_file, is_frontend, "in=http, the frontend"),
            ("--adapters-file", arguments.adapters_file, is_frontend, "in=http, the frontend"),
            ("--gateway-key-file", arguments.gateway_key_file, is_frontend, "in=http, the frontend"),
            ("--gateway-only", arguments.gateway_only or None, is_frontend, "in=http, the frontend"),
            ("--max-queued-requests", arguments.max_queued_requests, is_frontend, "in=http, the frontend"),
            ("--request-memory", arguments.request_memory, is_frontend, "in=http, the frontend"),
        ):
            if value is not None and not is_used:
                raise SetupError(f"{flag} does nothing for in={wiring.input}: it, or its variable, is for {user}")
        for flag, is_given in (("--nodes", self._nodes > 1), ("--role", arguments.role)):
            if is_given and not wiring.joins:
                raise SetupError(f"{flag} does nothing for in={wiring.input}: it is for a worker, with in=dyn://NAME")
        if self._nodes == 1 and (arguments.leader or arguments.group_port):
            raise SetupError("--leader and --group-port are for a worker on several nodes: say how many with --nodes")
        if arguments.gateway_only and not arguments.gateway_key_file:
            raise SetupError("with --gateway-only and no --gateway-key-file every request would be refused: give both")
        if arguments.request_log == "hashes" and (wiring.has_job or (is_frontend and not is_logged())):
            raise SetupError("--request-log hashes needs in=http, and a --log-level of info or debug")
        if (
            wiring.routes
            and not wiring.name
            and (arguments.aliases or arguments.single_model or arguments.adapters_file)
        ):
            raise SetupError("--aliases, --single-model and --adapters-file are about one model: name it with --name")
        if arguments.adapters_file and not wiring.routes and wiring.output not in ADAPTER_ENGINES:
            raise SetupError(f"adapters need the vllm or the sim engine, and not {kind_of(wiring.output)}")

    def _api_keys(self) -> ApiKeys:
        arguments, wiring = self._arguments, self.wiring
        if wiring.joins:
            # Beside an existing server, the variable is that server's own.
            if kind_of(wiring.output) != "http":
                access.refuse_unenforced_keys(os.environ, VLLM_KEY_VARIABLE)
            return ApiKeys(None)
        keys = access.api_key_source(arguments.api_keys_file, os.environ)
        return ApiKeys(
            keys,
            pool_key=self._key,
            share_cache=arguments.cache_scope == "shared",
            gateway_key_file=arguments.gateway_key_file,
            is_gateway_only=arguments.gateway_only,
        )

    def _registry(self, pool: PoolName) -> Registry:
        if self._parent:
            return Registry(self._parent.store, pool, self._key)
        # gRPC is slow to import, and only etcd needs it.
        from warmroute.discovery.etcd import EtcdStore

        return Registry(EtcdStore(self._etcd, self._arguments.etcd_credentials), pool, self._key)

    def _frontend(
        self, settings: FrontendSettings, metrics: CollectorRegistry, keys: ApiKeys | None = None
    ) -> Frontend:
        has_one_model = self._arguments.single_model or not self.wiring.routes
        return Frontend(
            self._key, self._arguments.router, settings, metrics, api_keys=keys, has_one_model=has_one_model
        )

    def _local_worker(self, http_port: int) -> ListeningWorker | None:
        arguments, wiring = self._arguments, self.wiring
        if wiring.routes and not wiring.joins:
            return None
        host = arguments.host if wiring.joins else "127.0.0.1"
        listener = listen(host, arguments.worker_port or 0, "--worker-port")
        if self._etcd:
            host = arguments.advertise_host or advertised_host(host, self._etcd[0])
        group = None
        if self._nodes > 1:
            START.wait_for("node")
            group = gather_members(arguments.host, arguments.group_port or GROUP_PORT, self._nodes, self._key)
            START.wait_for(None)
        engine = self._engine(http_port, group.node if group else None, host)
        self._cleanup.callback(engine.close)
        self._loop.run(engine.finish_loading())
        if group:
            group.is_serving = True
            self._cleanup.callback(group.close)
        worker_id = new_worker_id(os.environ.get(child.NAME_VARIABLE) or os.uname().nodename)
        worker = WorkerServer(
            engine, worker_id, self._key, WorkerSettings(stuck_timeout_s=arguments.stuck_timeout or STUCK_TIMEOUT_S)
        )
        name = wiring.name or engine.model_name or wiring.output
        port, aliases = local_endpoint(listener).port, (*(arguments.aliases or ()), *engine.aliases)
        return ListeningWorker(
            worker, listener, ModelRecord(worker.id, host, port, name, engine.card.digest(), aliases)
        )

    def _engine(self, http_port: int, node: Node | None, host: str) -> Engine:
        if self._routed:
            return PoolEngine(
                self._frontend(FrontendSettings(memory_bytes=sys.maxsize, request_log="off"), CollectorRegistry()),
                self._routed,
                self.wiring.name or "",
            )
        return load_engine(self.wiring.output, self._engine_settings(http_port, node, host))

    def _engine_settings(self, http_port: int, node: Node | None, host: str) -> EngineSettings:
        arguments, output = self._arguments, self.wiring.output
        logging_args = _VLLM_JSON_LOGS if output == "vllm" and arguments.log_format == "json" else []
        lora_args = [ENABLE_LORA_FLAG] if arguments.adapters_file else []
        args = [*logging_args, *lora_args, *self._engine_args]
        return EngineSettings(arguments.model, self.wiring.name or "", args, http_port, node, arguments.role, host)

    def _start_line(self, name: str | None, local: ListeningWorker | None) -> str:
        accelerator = local and local.worker.engine.accelerator
        engine = f"out={self.wiring.output}" + (f" on {accelerator}" if accelerator else "")
        return f"Serving {name or 'every model'} from {engine} to in={self.wiring.input}"
