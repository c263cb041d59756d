"""Builds the operator, frontend and worker images, under the names that the chart expects."""

import argparse
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from environments import ROOT, step

_BUILDERS = ("docker", "podman", "buildah")
_PARTS = ("operator", "frontend", "worker")


def main() -> None:
    version = runpy.run_path(str(ROOT / "runtime/warmroute/__init__.py"))["__version__"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--registry", default="localhost", help="the chart's image.registry (default: localhost)")
    parser.add_argument("--tag", default=version, help=f"the chart's image.tag (default: {version})")
    parser.add_argument("--push", action="store_true", help="push each image once it is built")
    parser.add_argument("--only", action="append", choices=_PARTS, help="build this image only; may be repeated")
    parser.add_argument("--builder", choices=_BUILDERS, help="default: the first of these that is installed")
    parser.add_argument("--base-image", help="an image with Python 3.11+ and pip, for the operator and the frontend")
    parser.add_argument("--worker-base-image", help="an image with vLLM, for the worker")
    parser.add_argument("build_flags", nargs="*", help="after --, flags for the builder")
    arguments = parser.parse_args()

    wanted = [arguments.builder] if arguments.builder else _BUILDERS
    builder = next(filter(shutil.which, wanted), None)
    if builder is None:
        sys.exit(f"error: found no image builder: install {' or '.join(wanted)}")
    for part in arguments.only or _PARTS:
        image = f"{arguments.registry.rstrip('/')}/warmroute-{part}:{arguments.tag}"
        base = arguments.worker_base_image if part == "worker" else arguments.base_image
        step(f"Building {image} with {builder}")
        flags = [f"--file={ROOT}/images/{part}.Containerfile", f"--tag={image}", *arguments.build_flags]
        _run(builder, "build", *flags, *([f"--build-arg=BASE_IMAGE={base}"] if base else []), ROOT)
        if arguments.push:
            _run(builder, "push", image)
        print(image)


def _run(builder: str, action: str, *arguments: str | Path) -> None:
    if subprocess.run([builder, action, *arguments], stdout=sys.stderr).returncode:
        sys.exit(f"error: `{builder} {action}` failed, as it says above")


if __name__ == "__main__":
    main()
