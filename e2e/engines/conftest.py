import pytest

from e2e.engines.servers import Servers
from e2e.harness.processes import Processes


@pytest.fixture(scope="session")
def python(engine_environment):
    return engine_environment / "bin/python"


@pytest.fixture(scope="class")
def servers(python, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("p")) as processes:
        yield Servers(python, processes)
