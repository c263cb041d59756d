"""The `warmroute` arguments that a spec stands for, the same in a pod and on one machine.

Values are joined to their flags with '=', so that one that starts with a dash stays a value.
"""

from warmroute.spec.models import Spec

# Signs a pool's registrations and authenticates its connections. Never a flag, which any user could read.
POOL_KEY_VARIABLE = "WARMROUTE_POOL_KEY"
API_KEYS_VARIABLE = "WARMROUTE_API_KEYS"
# How long a process that got SIGTERM goes on with its streams. A worker's can move, and it holds a GPU. A frontend's
# cannot, and one upgrade rolls both, so they may first have to wait out a cold start.
DRAIN_TIMEOUT_S = {"worker": 100, "frontend": 1200}
# How long an engine may have work and do none. Compiling a kernel for a new shape can take half of that.
STUCK_TIMEOUT_S = 60


def frontend_arguments(spec: Spec, pool: str) -> list[str]:
    return ["run", "in=http", f"out=dyn://{pool}", f"--name={spec.client_model_name}", f"--router={spec.router.policy}"]


def engine_arguments(spec: Spec) -> list[str]:
    return [*([f"--revision={spec.revision}"] if spec.revision else []), *spec.engine_args]


def worker_arguments(spec: Spec, pool: str, *, engine: str, gpus: int) -> list[str]:
    # First, so that the user's own flags win: they may split the GPUs another way.
    parallelism = [f"--tensor-parallel-size={gpus}"] if gpus > 1 else []
    return [
        "run",
        f"in=dyn://{pool}",
        f"out={engine}",
        f"--model={spec.model}",
        f"--name={spec.client_model_name}",
        "--",
        *parallelism,
        *engine_arguments(spec),
    ]
