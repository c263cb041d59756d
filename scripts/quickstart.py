"""Installs what is needed into .venv-quickstart, and serves a small model on two workers.

Any arguments go to `warmroute up`, such as --http-port 9000.
"""

import os
import shutil
import subprocess
import sys
from functools import partial

from environments import ROOT, ensure_environment, keep_bytecode, step
from install_torch import install_torch


def _has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


def main() -> None:
    keep_bytecode()
    python = ensure_environment(".venv-quickstart", "transformers.lock", partial(install_torch, cuda=_has_gpu()))
    step("Running warmroute up examples/smollm2.yaml, which first downloads 270 MB of weights")
    # In place of this process, so that signals reach it directly.
    os.execl(python, python, "-P", "-m", "warmroute", "up", ROOT / "examples/smollm2.yaml", *sys.argv[1:])


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
