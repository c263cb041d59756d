"""Installs what is needed into .venv, and runs lint, types and tests."""

import argparse
import subprocess
import sys
import time

from environments import ROOT, ensure_environment, keep_bytecode, step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heavy", action="store_true", help="add built images, real pods and real vLLM on the CPU")
    parser.add_argument("--kubeconfig", help="run the pod tests on this cluster, not on one made for them")
    parser.add_argument("--registry", help="with --kubeconfig: where the images were pushed")
    arguments = parser.parse_args()
    e2e_flags = [f"--{name}={value}" for name in ("kubeconfig", "registry") if (value := getattr(arguments, name))]
    if e2e_flags and not arguments.heavy:
        parser.error("the pod tests are in the heavy tier: add --heavy")

    keep_bytecode()
    tools = ensure_environment(".venv", "dev.lock").parent
    stages = {
        "Lint": ["ruff", "check", "."],
        "Format": ["ruff", "format", "--check", "."],
        "Types": ["mypy"],
        "Imports": ["lint-imports"],
        "Unit tests": ["pytest", "-q"],
        "End-to-end tests": ["pytest", "-v", "--durations=10", "e2e", *e2e_flags, *["--heavy"] * arguments.heavy],
    }
    for name, (tool, *flags) in stages.items():
        step(name)
        started = time.monotonic()
        if subprocess.run([tools / tool, *flags], cwd=ROOT).returncode:
            sys.exit(f"{name} failed")
        step(f"{name} passed in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
