"""Discovery against a real etcd."""

import json

import pytest

from e2e.harness.api import total
from e2e.harness.host import free_port, wait_until
from e2e.harness.tools import make_certificate
from runtime_tests.store_contract import StoreContract, next_workers, registered, watching
from warmroute.discovery.etcd import EtcdStore
from warmroute.protocol.endpoints import Endpoint


class TestEtcd(StoreContract):
    @pytest.fixture
    def store(self, etcd):
        # The first endpoint is dead, so every test also shows the move to the next.
        return EtcdStore([Endpoint("127.0.0.1", free_port()), Endpoint("127.0.0.1", etcd.start().port)], lease_ttl_s=2)

    async def test_both_keys_are_written_together_and_return_after_the_lease_is_revoked(self, store, etcd):
        async with registered(store, "worker"), watching(store) as listings:
            assert await next_workers(listings) == {"worker"}
            stored = json.loads(etcd.ctl("get", "--prefix", "/warmroute/", "-w", "json"))["kvs"]
            ((_, lease),) = {(key["create_revision"], key["lease"]) for key in stored}
            assert len(stored) == 2

            etcd.ctl("lease", "revoke", f"{lease:x}")

            assert await next_workers(listings) == set()
            assert await next_workers(listings) == {"worker"}


@pytest.fixture
def guarded(tools, etcd, tmp_path):
    """An etcd that wants TLS, a client certificate and a password, and the folder with all three."""
    folder = tmp_path / "credentials"
    folder.mkdir()
    certificate, key = folder / "tls.crt", folder / "tls.key"
    make_certificate(tools, certificate, key)
    (folder / "ca.crt").write_bytes(certificate.read_bytes())
    (folder / "username").write_text("root\n")
    etcd.url = etcd.url.replace("http:", "https:")
    etcd.start(
        f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={certificate}", "--client-cert-auth"
    )
    for command in (("user", "add", "root:hunter2"), ("auth", "enable")):
        etcd.ctl(f"--cacert={certificate}", f"--cert={certificate}", f"--key={key}", *command)
    return folder


def test_a_wrong_password_is_named_without_being_shown_and_a_corrected_one_is_picked_up(guarded, etcd, processes):
    (guarded / "password").write_text("hunter3")
    flags = (f"--etcd={etcd.url}", f"--etcd-credentials={guarded}")
    frontend = processes.warmroute("run", "in=http", "out=dyn://a", "--http-port=0", *flags)
    worker = processes.warmroute("run", "in=dyn://a", "out=sim", *flags)
    worker.wait_for("invalid user ID or password.*check --etcd and --etcd-credentials; retrying")

    (guarded / "password").write_text("hunter2\n")

    wait_until(lambda: total(frontend.url(), "warmroute_workers") == 1, "the worker")
    assert "hunter" not in frontend.stderr + worker.stderr
