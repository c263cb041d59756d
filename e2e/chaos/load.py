"""Clients behind a load balancer. They never pause or retry, and compare each answer with an undisturbed one."""

import asyncio
import math
import multiprocessing
import random
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress

import httpx

from e2e.chaos import PATIENCE_S, apis, grpc_calls
from e2e.chaos.adapters import CHANGING
from e2e.chaos.rig import TEAM
from runtime_tests.support.gateways import key_of
from runtime_tests.support.stack import events

_HTTP_CLIENTS, _GRPC_CLIENTS = 10, 2
_LEAVING_SHARE = 0.1
# This share of the completions has a salt of its own. Their answers are the same, but no cache has seen their blocks.
_UNSEEN_SHARE = 0.5
_READY_POLL_S = 0.25
# A server takes requests for 2 s after it has ceased to be ready. On a starved machine a probe can be older than that.
_MAX_PROBE_AGE_S = 0.75


class Load:
    """Entering it takes the undisturbed answers. The clients then ask for as long as `running` is open."""

    def __init__(self, rig, seed):
        # The right answers, by route.
        self.answered, self.failures = Counter(), []
        self._rig = rig
        # When each server was last found ready. Before the faults, all are.
        self._ready_at = dict.fromkeys(rig.addresses, math.inf)
        self._dice = random.Random(seed)
        self._requests = list(apis.make_requests(self._dice, rig.models, rig.embedder_name))
        self._grpc_processes = ProcessPoolExecutor(_GRPC_CLIENTS, multiprocessing.get_context("spawn"))
        self._is_done = False

    def __enter__(self):
        # For each request, its answer. One for the changing adapter has an answer for each version.
        self._expected = [[answer] for answer in asyncio.run(self._ask_once(self._requests))]
        if changing := [number for number, request in enumerate(self._requests) if request.model == CHANGING]:
            self._rig.adapters.swap_version()
            answers = asyncio.run(self._ask_once([self._requests[number] for number in changing]))
            for number, answer in zip(changing, answers, strict=True):
                assert answer not in self._expected[number], "the two versions must be told apart"
                self._expected[number].append(answer)
        return self

    def __exit__(self, *_):
        self._grpc_processes.shutdown(cancel_futures=True)

    @contextmanager
    def running(self):
        self._is_done = False
        (thread := threading.Thread(target=lambda: asyncio.run(self._run()))).start()
        try:
            yield
        finally:
            self._is_done = True
            thread.join()

    async def _ask_once(self, requests):
        async with _http_client() as client:
            return await asyncio.gather(*(self._ask(client, request, None) for request in requests))

    async def _run(self):
        numbers = range(len(self._requests))
        of_grpc = [number for number in numbers if self._requests[number].route in apis.GRPC_ROUTES]
        of_clients = [of_grpc] * _GRPC_CLIENTS + [[each for each in numbers if each not in of_grpc]] * _HTTP_CLIENTS
        async with _http_client() as client:
            clients = asyncio.gather(*(self._keep_asking(client, each) for each in of_clients))
            await asyncio.gather(clients, *(self._keep_probing(url, clients) for url in self._rig.addresses))

    async def _keep_probing(self, url, clients):
        async with _http_client() as client:
            while not clients.done():
                asked_at, is_ready = time.monotonic(), False
                with suppress(httpx.TransportError):
                    is_ready = (await client.get(f"{url}/ready")).is_success
                self._ready_at[url] = asked_at if is_ready else -math.inf
                await asyncio.sleep(_READY_POLL_S)

    async def _choose(self, urls):
        for _ in range(round(PATIENCE_S / _READY_POLL_S)):
            if ready := [url for url in urls if time.monotonic() - self._ready_at[url] < _MAX_PROBE_AGE_S]:
                return self._dice.choice(ready)
            await asyncio.sleep(_READY_POLL_S)
        raise AssertionError("no server is ready")

    async def _keep_asking(self, client, numbers):
        while not self._is_done:
            number = self._dice.choice(numbers)
            leaves_after_s = self._dice.random() if self._dice.random() < _LEAVING_SHARE else None
            try:
                await self._check(client, number, leaves_after_s)
            except Exception as error:
                if leaves_after_s is None or not isinstance(error, TimeoutError):
                    request = self._requests[number]
                    self.failures.append(f"{time.strftime('%X')} {request.route} of {request.model}: {error!r}")
                    print(f"{self.failures[-1]}\n", end="", flush=True)
                    await asyncio.sleep(0.1)

    async def _check(self, client, number, leaves_after_s):
        request, allowed = self._requests[number], self._expected[number]
        swaps = self._rig.adapters.swaps_ended if request.model == CHANGING else None
        answer = await self._ask(client, request, leaves_after_s)
        # A request that overlaps a swap may have either version, but not some of each.
        if swaps is not None and swaps == self._rig.adapters.swaps_begun:
            allowed = [allowed[swaps % 2]]
        assert answer in allowed, f"request {number} got {answer}, and not {allowed}"
        self.answered[request.route] += 1

    async def _ask(self, client, request, leaves_after_s):
        if request.route in apis.GRPC_ROUTES:
            # A gateway does not serve gRPC.
            address = self._rig.grpc_addresses[await self._choose(self._rig.urls)]
            arguments = address, request.route.rpartition("/")[2], request.body, leaves_after_s or PATIENCE_S
            return await asyncio.wrap_future(self._grpc_processes.submit(grpc_calls.call, *arguments))
        url, body = await self._choose(self._rig.addresses) + request.route, request.body
        if request.route == apis.COMPLETIONS and self._dice.random() < _UNSEEN_SHARE:
            body = body | {"cache_salt": self._dice.randbytes(8).hex()}
        async with asyncio.timeout(leaves_after_s), client.stream("POST", url, json=body) as response:
            if body.get("stream") and response.is_success:
                return apis.read_stream(request.route, [event async for event in events(response)])
            await response.aread()
        assert response.is_success, f"{url} answered {response.status_code}: {response.text}"
        return apis.read_whole(request.route, response.json())


def _http_client():
    # httpx can close an idle connection that it has just given to a request, so it is told to close none.
    limits = httpx.Limits(max_keepalive_connections=None, keepalive_expiry=None)
    return httpx.AsyncClient(timeout=PATIENCE_S, limits=limits, verify=False, trust_env=False, headers=key_of(TEAM))
