"""Discovery against a real etcd."""

import json

import pytest

from e2e.harness.host import free_port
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
