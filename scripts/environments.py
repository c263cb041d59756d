"""Makes the project's virtual environments with nothing but Python itself."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def step(text: str) -> None:
    # In one write, since two steps can begin together.
    print(f"==> {text}\n", end="", file=sys.stderr, flush=True)


def pip_install(python: Path, *arguments: str | Path, silent: bool = False) -> bool:
    command = [python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    # What pip prints is progress, not a result.
    output = subprocess.DEVNULL if silent else sys.stderr
    return subprocess.run(command, stdout=output, stderr=output).returncode == 0


def install_locked(python: Path, lock_file: Path, *options: str) -> None:
    step(f"Installing warmroute and the packages in requirements/{lock_file.name}")
    if not pip_install(python, "--quiet", "--no-deps", *options, "--requirement", lock_file, "--editable", ROOT):
        sys.exit("error: pip failed, as it says above: check the network, then run the command again")


def ensure_environment(name: str, lock: str, install: Callable[[Path, Path], None] = install_locked) -> Path:
    """The environment's Python. Installs only when the lock file or the project's definition has changed."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"error: this is Python {sys.version.split()[0]}: run the command with Python 3.11 or later")
    folder, lock_file = ROOT / name, ROOT / "requirements" / lock
    python, stamp = folder / "bin/python", folder / "installed"
    inputs = [lock_file.read_bytes(), (ROOT / "pyproject.toml").read_bytes(), bytes(ROOT), sys.version.encode()]
    wanted = hashlib.sha256(b"\0".join(inputs)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return python

    step(f"Creating {name}")
    if subprocess.run([sys.executable, "-m", "venv", "--clear", folder], capture_output=True).returncode:
        sys.exit(f"error: cannot create {folder}: check that it is writable, and on Debian install python3-venv")
    install(python, lock_file)
    stamp.write_text(wanted)
    return python


def keep_bytecode() -> None:
    """Without bytecode on disk, each start of a large library costs many seconds."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
