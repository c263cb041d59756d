#!/usr/bin/env bash
# Rewrites the lock files from pyproject.toml, with uv. Pass --upgrade to move to newer releases.
# They are resolved apart because transformers holds tokenizers at a release that is many times slower.
set -euo pipefail
cd "$(dirname "$0")/.."
compile() {
  uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate "$@"
}
compile "$@" --extra operator --extra plots --extra dev -o requirements/dev.lock
compile "$@" --constraint requirements/dev.lock -o requirements/base.lock
compile "$@" --constraint requirements/dev.lock --extra operator -o requirements/operator.lock
# torch is left out with all that it needs: which build to install depends on the machine.
compile "$@" --extra transformers --excludes <(echo torch) -o requirements/transformers.lock
