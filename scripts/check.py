"""Installs what is needed into .venv, and runs lint, types and tests."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from environments import ROOT, ensure_environment, keep_bytecode, step

# They need no real engine, but would take another quarter of an hour.
SLOW_TESTS = ("e2e/control_plane", "e2e/observing", "e2e/chaos")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heavy", action="store_true", help="add Kubernetes, built images, and real vLLM on the CPU")
    parser.add_argument("--kubeconfig", help="run the pod tests on this cluster, not on one made for them")
    parser.add_argument("--registry", help="with --kubeconfig: where the images were pushed")
    arguments = parser.parse_args()
    e2e_flags = [f"--{name}={value}" for name in ("kubeconfig", "registry") if (value := getattr(arguments, name))]
    if e2e_flags and not arguments.heavy:
        parser.error("the pod tests are in the heavy tier: add --heavy")

    keep_bytecode()
    tools = ensure_environment(".venv", "dev.lock").parent
    static = {"Lint": ["ruff", "check", "."], "Format": ["ruff", "format", "--check", "."]}
    if failed := run_stages(tools, static | {"Types": ["mypy"], "Imports": ["lint-imports"]}):
        sys.exit(f"{failed} failed")

    e2e = ["pytest", "-v", "--durations=10", "--tb=short"]
    tests, tests_aside = {"Unit tests": ["pytest", "-q"]}, {}
    if arguments.heavy:
        tests["End-to-end tests"] = [*e2e, "e2e", "-m", "not heavy"]
        tests["Install tests"] = [*e2e, "e2e/test_install.py", "--heavy"]
        elsewhere = ["--ignore=e2e/pods", "--ignore=e2e/test_install.py"]
        tests_aside["Heavy tests"] = [*e2e, "e2e", "--heavy", "-m", "heavy", *elsewhere]
        tests_aside["Pod tests"] = [*e2e, "e2e/pods", "--heavy", *e2e_flags]
    else:
        tests_aside["End-to-end tests"] = [*e2e, "e2e", "-m", "not heavy", *(f"--ignore={each}" for each in SLOW_TESTS)]
    # Each suite spends much of its time waiting, so some run beside the others. Their output comes last.
    with ThreadPoolExecutor() as pool:
        aside = [pool.submit(run_aside, tools, *each) for each in tests_aside.items()]
        failures = [run_stages(tools, tests)]
        for each in aside:
            failed, output = each.result()
            failures.append(failed)
            print(output, end="", flush=True)
    if any(failures):
        sys.exit(f"{' and '.join(filter(None, failures))} failed")


def run_aside(tools: Path, name: str, command: Sequence[str]) -> tuple[str | None, str]:
    """Runs one stage as `run_stages` does, and also returns what it has printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        failed = run_stages(tools, {name: command}, output)
        output.seek(0)
        return failed, output.read()


def run_stages(tools: Path, stages: Mapping[str, Sequence[str]], output: IO[str] | None = None) -> str | None:
    """Runs the stages in order until one fails, and returns the name of that one."""
    for name, (tool, *flags) in stages.items():
        step(name)
        started = time.monotonic()
        if subprocess.run([tools / tool, *flags], cwd=ROOT, stdout=output, stderr=output).returncode:
            return name
        step(f"{name} passed in {time.monotonic() - started:.0f} s")
    return None


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
