"""A real frontend and real workers in the test's own event loop, joined over loopback."""

import asyncio
import json
import socket
from collections import Counter

import httpx
import pytest
from prometheus_client import CollectorRegistry

from warmroute.engines.engine import Engine, EngineDiedError, EngineOutput, EngineSettings
from warmroute.engines.sim.engine import SimEngine
from warmroute.engines.sim.model import built_in_card
from warmroute.frontend.apis.routes import HTTP_APIS, add_api_routes
from warmroute.frontend.auth import ApiKeys
from warmroute.frontend.frontend import Frontend
from warmroute.frontend.settings import FrontendSettings
from warmroute.local.client import LocalClient
from warmroute.observability.incidents import INCIDENTS
from warmroute.protocol.errors import RequestError
from warmroute.protocol.frames import EngineInfo
from warmroute.protocol.registration import ModelRecord
from warmroute.serving.app import AdminRoutes
from warmroute.serving.http import HttpServer
from warmroute.serving.process import ListeningWorker
from warmroute.worker.settings import WorkerSettings
from warmroute.worker.worker import WorkerServer, new_worker_id

KEY = b"key"
CARD = built_in_card(4096)
EOS = CARD.eos_token_ids[0]


# Ten times the usual pace.
hurried = pytest.mark.settings(check_s=0.025, ping_s=0.1, heartbeat_s=0.05)


def sim(*args, role=None):
    return SimEngine(EngineSettings(None, "m", ["--step-ms=0", "--prefill-us-per-token=0", *args], role=role))


class Puppet(Engine):
    """Yields what the test feeds it: tokens or an EngineOutput, an exception to raise, or None to end."""

    def __init__(self, *feed, card=CARD, max_running=8, has_kv_events=False):
        self.card = card
        self.info = EngineInfo(16, 1000, max_running, has_kv_events)
        self.requests = []
        self.open_streams = 0
        self._feed = asyncio.Queue()
        self.feed(*feed)

    def feed(self, *items):
        for item in items:
            self._feed.put_nowait(item)

    async def generate(self, request):
        self.requests.append(request)
        self.open_streams += 1
        try:
            while (item := await self._feed.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item if isinstance(item, EngineOutput) else EngineOutput(list(item))
        finally:
            self.open_streams -= 1

    async def run(self, publish):
        await asyncio.Future()


def silence(worker):
    """As if its packets were dropped. Returns the way to undo it."""
    # Its thread sends a sign of life whenever the event loop is a little late.
    worker._watchdog.stop()
    worker._flush = lambda: setattr(worker, "_is_flush_due", False)
    return lambda: delattr(worker, "_flush")


async def until(condition, timeout_s=10):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.002)


def completion_head(body):
    """For a client that writes to the socket itself."""
    return b"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: %d\r\n\r\n" % len(body)


async def events(response):
    """The data of each server-sent event."""
    async for line in response.aiter_lines():
        if data := line.partition("data: ")[2]:
            yield data if data == "[DONE]" else json.loads(data)


def loopback_listener(port):
    """uvloop, on which the commands run, sets this option itself. Without it, a small frame can wait for 40 ms."""
    listener = socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _incidents():
    samples = INCIDENTS.collect()[0].samples
    return Counter({sample.labels["kind"]: int(sample.value) for sample in samples if sample.name.endswith("_total")})


class Stack:
    """`settings` can have fields of FrontendSettings and WorkerSettings, and options of ApiKeys and the server."""

    def __init__(self, policy="kv", api_keys=None, allowed_origins=(), has_one_model=False, apis=HTTP_APIS, **settings):
        def take(names):
            return {name: settings.pop(name) for name in names if name in settings}

        self._allowed_origins = allowed_origins
        self._apis = apis
        self._worker_settings = take(vars(WorkerSettings()))
        self._server_options = take(["max_connections", "idle_s"])
        trust = take(["gateway_key_file", "is_gateway_only"])
        self.metrics = CollectorRegistry()
        self.frontend = Frontend(
            KEY,
            policy,
            FrontendSettings(**settings),
            self.metrics,
            api_keys=ApiKeys(api_keys, **trust),
            has_one_model=has_one_model,
        )
        self.model = self.frontend.models.add("m")
        self.records = {}
        self._earlier_incidents = _incidents()
        self._listings = asyncio.Queue()
        self._listings.put_nowait([])
        self._tasks = {}

    async def __aenter__(self):
        self.app = app = AdminRoutes(lambda: True, self.metrics, self.frontend).new_app(
            ["*"], ["*"], self.frontend.api_keys
        )
        add_api_routes(app, self.frontend, self._allowed_origins, self._apis)
        listener = loopback_listener(0)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.client = httpx.AsyncClient(
            base_url=self.url,
            verify=False,
            trust_env=False,
            timeout=20,
            limits=httpx.Limits(max_connections=None),
        )
        self.http = HttpServer(app, listener, **self._server_options)
        self._tasks["http"] = asyncio.create_task(self.http.run_until_stopped())
        self._tasks["fleet"] = asyncio.create_task(self.frontend.run(self._listen()))
        await until(lambda: self.http.started)
        return self

    async def __aexit__(self, *_):
        await self.client.aclose()
        await self.http.abort()
        for server in self.http.servers:
            server.close()
        for name in list(self._tasks):
            await self._cancel(name)

    async def _listen(self):
        while True:
            yield await self._listings.get()

    async def _cancel(self, name):
        task = self._tasks.pop(name)
        task.cancel()
        try:
            await task
        except* (asyncio.CancelledError, EngineDiedError):
            pass

    def list(self, records):
        self.records = dict(records)
        self._listings.put_nowait(list(self.records.values()))

    def start_server(self, engine, *, name="m", key=KEY, port=0, **settings):
        server = WorkerServer(engine, new_worker_id("w"), key, WorkerSettings(**self._worker_settings | settings))
        listener = loopback_listener(port)
        self._tasks[server.id] = asyncio.create_task(server.run(listener))
        record = ModelRecord(server.id, *listener.getsockname(), name, engine.card.digest())
        self.list(self.records | {each.worker_id: each for each in ListeningWorker(server, listener, record).records})
        return server

    def start_worker(self, engine, **options):
        (worker,) = self.start_server(engine, **options).workers
        return worker

    async def add_worker(self, engine, **options):
        worker = self.start_worker(engine, **options)
        await until(lambda: worker.id in self.connected())
        return worker

    async def kill(self, worker):
        """Takes a worker, or a server with all its ranks."""
        self.list({each: record for each, record in self.records.items() if not each.startswith(worker.id)})
        await self._cancel(worker.id)
        await until(lambda: not any(each.startswith(worker.id) for each in self.connected()))

    def connected(self):
        return {worker.id: worker for model in self.frontend.models for worker in model.workers()}

    def metric(self, name, **labels):
        return self.metrics.get_sample_value(f"warmroute_{name}", {"model": "m", **labels})

    def has_ended(self, worker):
        return self._tasks[worker.id].done()

    def incidents(self):
        """Those since the stack was made. Every stack and worker in the process adds to them."""
        return _incidents() - self._earlier_incidents

    async def connect(self):
        return await asyncio.open_connection("127.0.0.1", self.client.base_url.port)

    async def complete(self, prompt="hello", **fields):
        return await self.client.post("/v1/completions", json={"model": "m", "prompt": prompt, **fields})

    async def chat(self, content="hello", **fields):
        body = {"model": "m", "messages": [{"role": "user", "content": content}], **fields}
        return await self.client.post("/v1/chat/completions", json=body)

    async def local_error(self):
        """What a local input, such as `in=text`, is told when its chat fails."""
        with pytest.raises(RequestError) as caught:
            await LocalClient(self.frontend, "m", {}).whole({"messages": [{"role": "user", "content": "hello"}]})
        return str(caught.value)

    def stream(self, prompt="hello", **fields):
        return self.client.stream("POST", "/v1/completions", json={"prompt": prompt, "stream": True, **fields})


def run_alone(scenario):
    """In a stack and an event loop of its own, for each example of a property test."""

    async def run():
        async with Stack() as stack:
            return await scenario(stack)

    return asyncio.run(run())


async def rest_of(stream):
    return [event async for event in stream]


def joined(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks if chunk != "[DONE]")


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def worker_of(response):
    assert response.status_code == 200, response.text
    return response.headers["x-warmroute-worker"]


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
