"""Installs torch into an environment, without CUDA where there is no GPU.

python3 scripts/install_torch.py VENV/bin/python    # the CPU build, on any machine
"""

import os
import sys
from pathlib import Path

from environments import pip_install, step

VERSION = "2.13.0"
_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def install_torch(python: Path, *options: str, cuda: bool) -> None:
    """`options` are for pip."""
    chosen = os.environ.get("WARMROUTE_TORCH")
    # On Linux the usual build brings several GB of CUDA. Elsewhere it has none.
    if chosen or cuda or sys.platform != "linux":
        step(f"Installing {chosen or 'torch'}")
        installed = pip_install(python, "--quiet", *options, chosen or f"torch=={VERSION}")
    else:
        step("Installing the CPU build of torch")
        cpu_build = f"torch=={VERSION}+cpu"
        # A configured mirror may have it. PyTorch's own index is the usual place.
        installed = pip_install(python, *options, cpu_build, silent=True) or pip_install(
            python, "--quiet", "--retries=1", "--timeout=20", f"--index-url={_CPU_INDEX}", *options, cpu_build
        )
    if not installed:
        sys.exit(
            "error: cannot install torch: check the network, or set WARMROUTE_TORCH to a wheel or a requirement, "
            f"such as torch=={VERSION}, which on Linux brings CUDA"
        )


if __name__ == "__main__":
    install_torch(Path(sys.argv[1]), cuda=False)
