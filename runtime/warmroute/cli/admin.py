"""The routes for probes and for Prometheus, which frontends and workers both have."""

import asyncio
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from warmroute.frontend.demand import demand_report
from warmroute.frontend.fleet import Fleet
from warmroute.frontend.openai.responses import json_response
from warmroute.frontend.status import status_report
from warmroute.protocol.demand import DEMAND_PATH
from warmroute.protocol.incidents import INCIDENTS
from warmroute.protocol.status import STATUS_PATH


def base_app(is_ready: Callable[[], bool], metrics: CollectorRegistry) -> FastAPI:
    # FastAPI would look for OpenTelemetry providers in every request.
    app = FastAPI(title="warmroute", openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    metrics.register(INCIDENTS)
    tasks = Gauge("warmroute_tasks", "Tasks on the event loop, to show a leak", registry=metrics)

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/ready")
    async def ready() -> Response:
        return Response(status_code=200 if is_ready() else 503)

    @app.get("/metrics")
    async def scrape() -> Response:
        tasks.set(len(asyncio.all_tasks()))
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return app


def add_reports(app: FastAPI, fleet: Fleet) -> None:
    """The routes that the autoscaler and `warmroute status` read."""

    @app.get(DEMAND_PATH)
    async def demand(request: Request) -> Response:
        return json_response(request, demand_report(fleet))

    @app.get(STATUS_PATH)
    async def status(request: Request) -> Response:
        return json_response(request, status_report(fleet))
