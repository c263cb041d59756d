import pytest

from e2e.harness.engines import download_model, ensure_engine_environment, make_tiny_layouts
from e2e.harness.etcd import Etcd
from e2e.harness.processes import Processes
from e2e.harness.tools import fetch_tools


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="add built images, real pods and real vLLM")
    parser.addoption("--kubeconfig", help="run the pod tests on this cluster")
    parser.addoption("--registry", help="where that cluster finds the images")
    parser.addoption("--chaos-rounds", type=int, default=1, help="each round has every fault once, in about a minute")
    parser.addoption("--chaos-seed", type=int, default=1, help="decides the requests and the order of the faults")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "e2e" not in item.path.parts:
            continue
        is_heavy = item.get_closest_marker("heavy")
        # Fixtures are not timed: the first to need a tool downloads or compiles it.
        limit_s = 300 * config.getoption("--chaos-rounds") if "chaos" in item.path.parts else 120
        item.add_marker(pytest.mark.timeout(2400 if is_heavy else limit_s, func_only=True))
        if is_heavy and not config.getoption("--heavy"):
            item.add_marker(pytest.mark.skip(reason="in the heavy tier: pass --heavy"))


@pytest.fixture(scope="session")
def tools():
    return fetch_tools()


@pytest.fixture(scope="session")
def engine_environment():
    return ensure_engine_environment()


@pytest.fixture(scope="session")
def model_folder():
    return download_model()


@pytest.fixture(scope="session")
def tiny_layouts(engine_environment, model_folder):
    return make_tiny_layouts(engine_environment, model_folder)


@pytest.fixture
def processes(tmp_path_factory):
    # A short path, since vLLM makes sockets in it.
    with Processes(tmp_path_factory.mktemp("p")) as started:
        yield started


@pytest.fixture
def etcd(tools, processes, tmp_path):
    """Not yet started."""
    return Etcd(tools, processes, tmp_path)
