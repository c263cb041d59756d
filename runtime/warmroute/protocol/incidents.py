"""The faults that a process recovers from. Each has a count and one log line. docs/failure-modes.md lists them."""

import logging
import traceback
from enum import StrEnum, auto

from prometheus_client import Counter

from warmroute.protocol.errors import Fault, RequestError

_log = logging.getLogger(__name__)


class Incident(StrEnum):
    WORKER_LOST = auto()
    WORKER_FROZEN = auto()
    WORKER_LEFT = auto()
    WORKER_UNREACHABLE = auto()
    WORKER_SET_ASIDE = auto()
    ENGINE_FAILED = auto()
    FRONTEND_FROZEN = auto()
    INTERNAL_ERROR = auto()
    STREAM_RESTARTED = auto()
    STREAM_ISOLATED = auto()
    STREAM_FAILED = auto()
    OVERLOAD = auto()
    ENGINE_STUCK = auto()
    ETCD_UNREACHABLE = auto()
    LEASE_LOST = auto()
    BAD_RECORD = auto()
    BAD_FRAME = auto()
    RECORD_LOST = auto()
    KEYS_UNREADABLE = auto()
    TOO_MANY_CONNECTIONS = auto()
    DRAIN_CUT_SHORT = auto()


INCIDENTS = Counter("warmroute_incidents", "Faults that this process has met", ["kind"], registry=None)
for _kind in Incident:
    # An alert on an increase misses a series that starts at 1.
    INCIDENTS.labels(_kind)


def report(kind: Incident, message: str, *, level: int = logging.WARNING, **fields: object) -> None:
    """The message is a format string of ours, and names the fields. No field may hold a client's prompt."""
    INCIDENTS.labels(kind).inc()
    _log.log(level, "%s", message.format(**fields), extra={"fields": {"incident": kind, **fields}})


def report_exception(kind: Incident, message: str, error: BaseException, **fields: object) -> None:
    """Adds the exception's type and traceback, but not its text, which can quote a prompt or a password."""
    INCIDENTS.labels(kind).inc()
    extra = {"fields": {"incident": kind, **fields}, "frames": "".join(traceback.format_tb(error.__traceback__))}
    _log.error("%s, with %s", message.format(**fields), type(error).__name__, extra=extra)


def report_internal_error(request_id: str, error: BaseException) -> RequestError:
    """For a fault of the frontend's own. Returns what its client is told."""
    report_exception(Incident.INTERNAL_ERROR, "request {request} failed in the frontend", error, request=request_id)
    return RequestError("the frontend failed: see its log", fault=Fault.INTERNAL)
