"""Where things are on this machine, and what to do when it cannot run a test."""

import fcntl
import hashlib
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warmroute-tests"
CHART = ROOT / "charts/warmroute"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
_PORTS = iter(random.sample(range(20_000, 30_000), 10_000))


def require(is_met, reason, *, hardware=False):
    """Skips with the reason. In CI, only missing hardware is a reason."""
    if is_met:
        return
    if os.environ.get("CI") and not hardware:
        pytest.fail(f"CI has to run this test, but {reason}", pytrace=False)
    pytest.skip(reason)


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    require(not missing, f"{', '.join(missing)} not found: run e2e/harness/install_system_packages.sh")


def run(*command, check=True, **options):
    """Standard output. A failure shows all that the command printed."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, f"{command} failed:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout if check else done


def cached(name, inputs, build):
    """A folder under CACHE, which `build` fills again when `inputs` have changed."""
    folder = CACHE / name
    stamp = CACHE / f"{name}.built"
    wanted = hashlib.sha256(repr(inputs).encode()).hexdigest()
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        # The suites run beside each other, and need some of the same folders.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder.is_dir() and stamp.exists() and stamp.read_text() == wanted):
            stamp.unlink(missing_ok=True)
            folder.mkdir(exist_ok=True)
            build(folder)
            stamp.write_text(wanted)
    return folder


def free_port():
    """Below those that the kernel hands out, one of which could be taken while a server is still starting."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, what, timeout_s=30):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what() if callable(what) else what}"
        time.sleep(0.1)
    return value
