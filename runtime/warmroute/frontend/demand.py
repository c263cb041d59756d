"""The frontend's report to the autoscaler."""

from warmroute.frontend.fleet import Fleet
from warmroute.protocol.demand import FrontendDemand
from warmroute.routing.admission import worker_demand


def demand_report(fleet: Fleet) -> FrontendDemand:
    models = fleet.models.values()
    return FrontendDemand(
        queued=sum(model.queue_depth() for model in models),
        arrived=sum(model.tally.arrived for model in models),
        completed=sum(model.tally.completed for model in models),
        workers=[
            worker_demand(worker, fleet.host_of(worker))
            for model in models
            for worker in model.workers()
            if worker.is_serving
        ],
    )
