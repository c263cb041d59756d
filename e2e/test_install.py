"""The ways to get warmroute, each from a fresh clone and into a fresh environment."""

import json
import shlex
import shutil
import signal
import sys

import httpx
import pytest

from e2e.harness.api import stream_chat, total, user
from e2e.harness.host import ROOT, require_programs, run
from e2e.harness.processes import survivors

pytestmark = pytest.mark.heavy


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    require_programs("git")
    folder = tmp_path / "clone"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "test")):
        run("git", *command, cwd=folder)
    yield folder
    shutil.rmtree(tmp_path)


def installed(python):
    return {package["name"].lower() for package in json.loads(run(python, "-m", "pip", "list", "--format=json"))}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_has_no_torch_and_runs_up_away_from_the_checkout(clone, processes, tmp_path, source):
    away, python = tmp_path / "away", tmp_path / "venv/bin/python"
    away.mkdir()
    shutil.copy(clone / "examples/sim.yaml", away)
    if source == "wheel":
        # This builds the wheel from the source distribution, so it tests both.
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        requirement = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(python, "-m", "pip", "install", "--no-compile", requirement)
    shutil.rmtree(clone)

    up = processes.start(python.with_name("warmroute"), "up", "sim.yaml", "--http-port=0", cwd=away)

    assert len(stream_chat(up.url(120), "sim", [user("hello")], max_tokens=5)[0].split()) == 5
    assert up.end(signal.SIGINT) == 0
    assert "kind: Service" in run(python.with_name("warmroute"), "render", "sim.yaml", cwd=away)
    assert not installed(python) & {"torch", "transformers", "vllm", "kopf", "kubernetes"}


def test_the_readmes_quickstart_serves_a_real_model_on_two_workers(clone, processes):
    assert "python3 scripts/quickstart.py" in (clone / "README.md").read_text()

    quickstart = processes.start(sys.executable, "scripts/quickstart.py", "--http-port=0", cwd=clone)

    _, address, *_, body = shlex.split(quickstart.wait_for("curl .*\n", 800)[0])
    answer = httpx.post(address, json=json.loads(body) | {"temperature": 0}, timeout=120).json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert total(quickstart.url(), "warmroute_workers") == 2
    children = quickstart.descendants()
    assert (quickstart.end(signal.SIGINT), survivors(children)) == (0, [])
    if not shutil.which("nvidia-smi"):
        assert not [
            name for name in installed(clone / ".venv-quickstart/bin/python") if "nvidia" in name or "cuda" in name
        ]
