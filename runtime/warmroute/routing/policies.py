"""The values of `router.policy`."""

from collections.abc import Callable, Sequence
from itertools import compress
from random import Random

from warmroute.routing.admission import has_room
from warmroute.routing.cost import cheapest
from warmroute.routing.prefix import Prefix
from warmroute.routing.usual import UsualAnswer
from warmroute.routing.workers import WorkerState
from warmroute.spec.models import Policy

# From a prompt, the workers, the time and the usual answer to a worker, or to None for "wait".
Picker = Callable[[Prefix, Sequence[WorkerState], float, UsualAnswer], WorkerState | None]


def make_picker(policy: Policy, random: Random) -> Picker:
    if policy == "kv":
        return cheapest
    last_id = ""

    def pick(prefix: Prefix, workers: Sequence[WorkerState], now: float, usual: UsualAnswer) -> WorkerState | None:
        nonlocal last_id
        roomy = list(compress(workers, map(has_room, workers, prefix.new_tokens(workers))))
        if not roomy:
            return None
        if policy == "random":
            return random.choice(roomy)
        if policy == "least-loaded":
            return min(roomy, key=lambda worker: (worker.load.streams, random.random()))
        chosen = min(roomy, key=lambda worker: (worker.id <= last_id, worker.id))
        last_id = chosen.id
        return chosen

    return pick
