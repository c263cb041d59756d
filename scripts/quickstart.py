"""Installs what is needed into .venv-quickstart, and serves a small model on two workers.

Any arguments go to `warmroute up`, such as --http-port 9000.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from environments import ROOT, ensure_environment, install_locked, keep_bytecode, pip_install, step
from install_torch import install_torch

_EXAMPLE = ROOT / "examples/smollm2.yaml"
_DOWNLOAD = """
import contextlib, pathlib, sys, yaml
from warmroute.engines.model_files import fetch_model
from warmroute.protocol.errors import SetupError
with contextlib.suppress(SetupError, KeyboardInterrupt):
    fetch_model(yaml.safe_load(pathlib.Path(sys.argv[1]).read_text())["spec"]["model"], None, weights=True)
"""
# Most of pip's time would go into compiling modules that are never imported. Python compiles the others as it goes.
_NO_COMPILE = "--no-compile"


def _has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


def _install(python: Path, lock_file: Path) -> None:
    """Installs torch beside the other packages and the download. No two pips ever write the same package."""
    with ThreadPoolExecutor(1) as background:
        locked = background.submit(install_locked, python, lock_file, _NO_COMPILE)
        install_torch(python, "--no-deps", _NO_COMPILE, cuda=_has_gpu())
        locked.result()
    step("Installing what torch needs, and downloading 270 MB of weights")
    # If this fails, `warmroute up` tries again and names the cause.
    with subprocess.Popen([python, "-P", "-c", _DOWNLOAD, _EXAMPLE]) as download:
        if not pip_install(python, "--quiet", _NO_COMPILE, "torch"):
            download.kill()
            sys.exit("error: pip failed, as it says above: check the network, then run the command again")


def main() -> None:
    keep_bytecode()
    python = ensure_environment(".venv-quickstart", "transformers.lock", _install)
    step("Running warmroute up examples/smollm2.yaml")
    # In place of this process, so that signals reach it directly.
    os.execl(python, python, "-P", "-m", "warmroute", "up", _EXAMPLE, *sys.argv[1:])


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
