"""Two gateways, two frontends, four workers and three etcd members. Frontends reach the last two through valves."""

import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx

from e2e.chaos import PATIENCE_S
from e2e.chaos.adapters import CHANGING, STEADY, Adapters
from e2e.harness import valve
from e2e.harness.api import decoded_handoffs, total
from e2e.harness.etcd import EtcdCluster
from e2e.harness.gateways import GatewayFiles
from e2e.harness.host import free_port, wait_until
from runtime_tests.support.gateways import alias, team
from warmroute.engines.sim.model import built_in_card
from warmroute.spec.gateway_config import Destination, ModelConfig

WORKERS = 4
TEAM = "everyone"
# The only settings that are not the defaults. They keep a run short.
STUCK_TIMEOUT_S, HAND_OVER_AFTER_S = 3, 0.3


class Rig(ExitStack):
    """Its workers run an engine file, whose characters take several tokens each."""

    # The names that clients ask for.
    models, embedder_name = ("m",), None
    # The numbers of the processes that a fault may end.
    mortal_servers, mortal_workers = range(2), range(WORKERS)

    def __init__(self, tools, processes, folder):
        super().__init__()
        self._processes, self._folder = processes, folder
        card = built_in_card(4096)
        (folder / "tokenizer.json").write_text(card.tokenizer_json)
        (folder / "chat_template.jinja").write_text(card.chat_template)
        self.etcd = EtcdCluster(tools, processes, folder)
        self.frontend_ports, self._worker_ports = ([free_port() for _ in range(count)] for count in (2, WORKERS))
        self.urls = [f"http://127.0.0.1:{port}" for port in self.frontend_ports]
        self._grpc_ports = [free_port() for _ in self.urls]
        self.grpc_addresses = {url: f"127.0.0.1:{port}" for url, port in zip(self.urls, self._grpc_ports, strict=True)}
        self.frontends, self.workers, self._all = [None] * 2, [None] * WORKERS, []
        self._has_started = set()
        self.gateway_files, self.gateways = GatewayFiles(folder / "gateway", replicas=2), [None] * 2
        # Clients call the frontends and the gateways alike.
        self.addresses = [*self.urls, *self.gateway_files.urls]

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            # The valves' threads would keep Python from exiting.
            self.close()
            raise
        return self

    def _start(self):
        self.etcd.start()
        self.configure_gateways(weight=1)
        self.etcd_valve = self.enter_context(valve.Valve(*self.etcd.ports))
        self.worker_valves = [self.enter_context(valve.Valve(port)) for port in self._worker_ports]
        for number in range(2):
            self.start_frontend(number)
            self.start_gateway(number)
        self._start_workers()
        self.wait_until_whole()

    def start_frontend(self, number, *flags):
        etcd = ",".join(f"{valve.HOST}:{port}" for port in self.etcd.ports)
        self.frontends[number] = self._run(
            "out=dyn://chaos",
            f"--http-port={self.frontend_ports[number]}",
            f"--grpc-port={self._grpc_ports[number]}",
            f"--etcd={etcd}",
            self.gateway_files.key_flag,
            *flags,
        )

    def configure_gateways(self, weight, catalog=None):
        """Each frontend stands for a deployment, so that one is the other's fallback."""
        limits = {"requestsPerMinute": 100_000, "tokensPerMinute": 10**9, "concurrentRequests": 100 + weight}
        teams, models = [team(TEAM, weight=weight, limits=limits)], [alias("m", a=weight, b=1)]
        deployments = dict(zip("ab", self.urls, strict=True))
        self.gateway_files.configure("m", deployments, catalog=catalog, teams=teams, models=models)

    def start_gateway(self, number):
        self.gateways[number] = self._processes.warmroute(*self.gateway_files.arguments(number), "--log-format=json")
        self._all.append(self.gateways[number])

    def start_worker(self, number):
        self._start_worker(number, f"out=pytok:{Path(__file__).with_name('engine.py')}", f"--model={self._folder}")

    def _start_workers(self):
        for number in range(WORKERS):
            self.start_worker(number)

    def _start_worker(self, number, *engine):
        self.workers[number] = self._run(
            "in=dyn://chaos",
            *(f"--worker-port={self._worker_ports[number]}", f"--advertise-host={valve.HOST}"),
            *(f"--etcd={','.join(self.etcd.urls)}", f"--stuck-timeout={STUCK_TIMEOUT_S}"),
            # Half of them finish their streams on SIGTERM, and half hand them over.
            *[f"--drain-timeout={HAND_OVER_AFTER_S}"] * (number % 2),
            *engine,
        )

    def wait_until_whole(self):
        count = WORKERS + bool(self.embedder_name)

        def is_whole():
            try:
                return all(total(url, "warmroute_workers") == count for url in self.urls)
            except httpx.TransportError:
                return False

        for process in (*self.frontends, *self.gateways, *self.workers):
            # Finding the line reads the whole log, which gets long.
            if process not in self._has_started:
                process.url(PATIENCE_S)
                self._has_started.add(process)
        wait_until(is_whole, "both frontends to have every worker", PATIENCE_S)

    def load_counters(self):
        gauges = dict.fromkeys(self.urls, ("queue_depth", "requests_in_flight"))
        gauges |= {each.url(): ("queue_depth", "requests_in_flight", "queued_prefill_tokens") for each in self.workers}
        gauges |= dict.fromkeys(self.gateway_files.admin_urls, ("team_open_requests",))
        counters = {
            (url, name): total(url, f"warmroute_{name}", PATIENCE_S) for url, names in gauges.items() for name in names
        }
        for url in self.urls:
            for worker in httpx.get(f"{url}/internal/v1/demand", timeout=PATIENCE_S).json()["workers"]:
                counters[url, worker["worker_id"]] = worker["running"] + worker["waiting"] + worker["fullness"]
        return counters

    def log(self):
        """Of every process that has run. It fails on a line that is not JSON."""
        return [json.loads(line) for process in self._all for line in process.stderr.splitlines()]

    def incidents(self):
        return Counter(entry["incident"] for entry in self.log() if "incident" in entry)

    def _run(self, *arguments, name="m"):
        self._all.append(self._processes.warmroute("run", f"--name={name}", "--log-format=json", *arguments))
        return self._all[-1]


class PooledRig(Rig):
    """Simulated workers with both tiers and adapters, and a fifth that embeds.

    Two of them prefill, and two decode. The first that decodes has two ranks on two nodes, which rules out
    tiers and adapters for it.
    """

    models, embedder_name = ("m", CHANGING, "m", *STEADY), "embedder"
    # Caches so small, and prompts so slow, that most requests are worth a hand-off.
    _ENGINE = (
        "--",
        "--step-ms=10",
        "--prefill-us-per-token=1500",
        "--link-gb-per-s=0.5",
        "--num-gpu-blocks-override=70",
    )
    # A block takes 2 MiB, so these hold 150 and 500 of them. Neither holds all the prompts.
    _TIERS = ("--kv-offloading-size=0.3", f"--kv-shared-size-limit={1000 << 20}")
    # One slot fewer than there are adapters in use.
    _LORA = ("--enable-lora", "--max-loras=2", "--lora-load-ms=20")
    _EMBEDDING = ("--", "--convert=embed", "--prefill-us-per-token=300")

    def __init__(self, tools, processes, folder):
        super().__init__(tools, processes, folder)
        self.adapters, self.volume = Adapters(folder / "adapters", self.urls), folder / "volume"
        self.member = self.embedder = None

    def start_frontend(self, number):
        super().start_frontend(number, f"--adapters-file={self.adapters.file}")

    def configure_gateways(self, weight):
        """A Service would lead to both frontends. There is none here, so each name has both as its targets."""
        names = sorted({*self.models, self.embedder_name})
        catalog = [ModelConfig(name, [Destination("a", name, weight), Destination("b", name)]) for name in names]
        super().configure_gateways(weight, catalog)

    def start_embedder(self):
        etcd = f"--etcd={','.join(self.etcd.urls)}"
        self.embedder = self._run("in=dyn://chaos", "out=sim", etcd, *self._EMBEDDING, name=self.embedder_name)

    def _start_workers(self):
        super()._start_workers()
        self.start_embedder()

    def start_worker(self, number):
        flags = ["out=sim", f"--role={'prefill' if number > 1 else 'decode'}"]
        if number:
            self._start_worker(
                number, *flags, *self._ENGINE, *self._LORA, *self._TIERS, f"--kv-shared-dir={self.volume}"
            )
            return
        if self.member:
            self.member.popen.wait(PATIENCE_S)
        flags += ["--nodes=2", f"--group-port={free_port()}"]
        self._start_worker(number, *flags, *self._ENGINE, "--data-parallel-size=2")
        self.member = self._run("in=dyn://chaos", *flags, "--leader=127.0.0.1", f"--etcd={self.etcd.urls[0]}")

    def handoffs(self):
        """Counts those since each frontend last started."""
        return sum(map(decoded_handoffs, self.urls))
