import secrets
import signal

import pytest

from e2e.harness.control_plane import ControlPlane
from e2e.harness.host import CHART
from e2e.harness.processes import Processes


@pytest.fixture(scope="package")
def cluster(tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("control-plane")
    with Processes(folder) as processes:
        cluster = ControlPlane(tools, processes, folder)
        cluster.operator_kubeconfig = cluster.install(CHART)
        cluster.start_controllers()
        yield cluster


@pytest.fixture
def start_operator(cluster, processes):
    return lambda *flags: processes.warmroute("operator", *flags, env={"KUBECONFIG": cluster.operator_kubeconfig})


@pytest.fixture
def namespace(cluster):
    name = f"test-{secrets.token_hex(3)}"
    cluster.kubectl("create", "namespace", name)
    cluster.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    return name


@pytest.fixture
def operator(start_operator, namespace):
    process = start_operator(f"--namespace={namespace}")
    yield process
    assert process.end(signal.SIGTERM) == 0, process.stderr
    assert "Traceback" not in process.stderr
