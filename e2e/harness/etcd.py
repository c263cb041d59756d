"""Real etcd on loopback: one member, or three."""

import json
import subprocess

from e2e.harness.host import free_port, run, wait_until


class Etcd:
    def __init__(self, tools, processes, folder):
        self._bin, self._processes, self._folder = tools / "bin", processes, folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._process = None

    def start(self, *flags):
        """Always empty, as the chart's etcd is after a restart."""
        self._process = self._processes.start(
            self._bin / "etcd",
            f"--data-dir={self._folder / f'etcd-{free_port()}'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            *flags,
        )
        self._process.wait_for("ready to serve client requests")
        return self

    def kill(self):
        self._process.kill()

    def ctl(self, *arguments):
        return run(self._bin / "etcdctl", f"--endpoints={self.url}", *arguments)

    def keys(self):
        return self.ctl("get", "--prefix", "--keys-only", "/warmroute/").split()


class EtcdCluster:
    def __init__(self, tools, processes, folder):
        self._bin, self._processes, self._folder = tools / "bin", processes, folder
        self.ports = [free_port() for _ in range(3)]
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        self.members = [None] * 3
        self._peers = [f"http://127.0.0.1:{free_port()}" for _ in range(3)]
        self._generation = 0

    def start(self, numbers=range(3), *, empty=False):
        self._generation += empty
        for number in numbers:
            self.members[number] = self._processes.start(
                self._bin / "etcd",
                f"--name={number}",
                f"--data-dir={self._folder / f'etcd-{self._generation}-{number}'}",
                *(f"--{kind}-client-urls={self.urls[number]}" for kind in ("listen", "advertise")),
                *(f"--{kind}-peer-urls={self._peers[number]}" for kind in ("listen", "initial-advertise")),
                f"--initial-cluster={','.join(f'{name}={url}' for name, url in enumerate(self._peers))}",
                f"--initial-cluster-token={self._generation}",
            )
        wait_until(self.is_healthy, "etcd", 60)
        return self

    def kill(self, numbers=range(3)):
        for number in numbers:
            self.members[number].kill()

    def is_healthy(self):
        command = [self._bin / "etcdctl", f"--endpoints={','.join(self.urls)}", "--command-timeout=1s"]
        return subprocess.run([*command, "endpoint", "health"], capture_output=True).returncode == 0

    def ctl(self, *arguments):
        return run(self._bin / "etcdctl", f"--endpoints={','.join(self.urls)}", *arguments)

    keys = Etcd.keys

    def compact(self):
        self.ctl("compact", str(json.loads(self.ctl("put", "/elsewhere", "", "-w", "json"))["header"]["revision"]))
