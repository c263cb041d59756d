"""The two halves that a `warmroute run` process can have."""

import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from warmroute.discovery.registry import Registry
from warmroute.frontend.api_keys import ApiKeys
from warmroute.frontend.fleet import Fleet
from warmroute.protocol.registration import ModelRecord
from warmroute.worker.worker import Worker


@dataclass(frozen=True)
class WorkerRole:
    worker: Worker
    listener: socket.socket
    record: ModelRecord


@dataclass(frozen=True)
class Api:
    fleet: Fleet
    keys: ApiKeys
    allowed_origins: Sequence[str]
    grpc_listener: socket.socket | None


async def listings(registry: Registry | None, role: WorkerRole | None) -> AsyncIterator[list[ModelRecord]]:
    """With both halves there is no registry: the frontend is told of its one worker directly."""
    if registry:
        async for records in registry.watch():
            yield records
    elif role:
        await role.worker.warm_up()
        yield [role.record]
