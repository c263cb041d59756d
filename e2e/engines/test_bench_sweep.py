"""The sweep on real vLLM that docs/bench.md opens with, at sizes that a CPU gets through."""

import json
import shlex

import pytest

from e2e.harness.engines import ENGINE_ENV, VLLM_ARGS
from e2e.harness.processes import survivors
from e2e.test_bench import COMMANDS

pytestmark = pytest.mark.heavy


def test_a_sweep_on_vllm_has_exact_sizes_no_hits_and_a_fit(python, model_folder, processes, tmp_path):
    documented = shlex.split(next(line for line in COMMANDS if " -m " in line), comments=True)[1:]
    smaller = ["-m", model_folder, "-i", "40,80", "-o", "4", "-b", "1,2", "-r", "2", "-e", "-M", "4", "--json"]
    engine_args = [arg for arg in VLLM_ARGS if not arg.startswith(("--enforce-eager", "--max-model-len"))]
    sweep = processes.warmroute(*documented, *smaller, "--", *engine_args, python=python, env=ENGINE_ENV, cwd=tmp_path)
    sweep.wait_for("1 of 4: ", 600)
    children = sweep.descendants()

    assert sweep.popen.wait(300) == 0, sweep.stderr
    report = json.loads(sweep.stdout)
    sizes = [(cell["prompt_tokens"], cell["output_tokens"], cell["cached_tokens"]) for cell in report["cells"]]
    assert sizes == [(40, 4, 0), (80, 4, 0)] * 2
    assert (report["target"], report["accelerator"], report["capacity"]["max_num_seqs"]) == ("vllm", "cpu", 4)
    assert (len(report["fit"]["held_out"]), report["warnings"]) == (4, [])
    assert [child for child in survivors(children) if "EngineCore" in child.name()] == []
