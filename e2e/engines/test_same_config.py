"""The worker's engine has the config that `vllm serve` resolves for the same flags, on any GPU."""

import json
import shutil

import pytest

from e2e.harness.engines import ENGINE_ENV, VLLM_LOCAL_ENV
from e2e.harness.host import ROOT, run
from e2e.harness.processes import clean_environment

pytestmark = pytest.mark.heavy


def like_qwen3_30b(model_folder, folder):
    """A mixture of experts with the sizes of Qwen3-30B-A3B, and no weights."""
    shutil.copytree(model_folder, folder, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768}
    kind = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(kind | sizes))
    return folder


@pytest.mark.parametrize(("platform", "batch"), [("h100", [1024, 8192]), ("l4", [256, 2048]), ("cpu", None)])
def test_every_field_is_the_same_but_for_the_listed_ones(python, model_folder, tiny_layouts, tmp_path, platform, batch):
    (file := tmp_path / "serve.yaml").write_text("max-num-seqs: 7\nenforce-eager: true\nport: 8000\n")
    llama = str(model_folder)
    cases = {
        "defaults": [llama, []],
        "limits": [llama, ["--max-model-len", "4k", "--max_num_batched_tokens=512", "--served-model-name", "a", "b"]],
        "tuning": [llama, ["--performance-mode=throughput", "-O3", "--compilation-config.cudagraph_mode=NONE"]],
        "parsers": [llama, ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]],
        "a file": [llama, ["--config", str(file), "--seed=3"]],
        "adapters": [llama, ["--enable-lora"]],
        "sliding": [str(tiny_layouts / "gemma4"), []],
        "mamba": [str(tiny_layouts / "mamba_hybrid"), []],
    }
    if batch:
        cases["several GPUs"] = [llama, ["-tp", "3", "--kv-cache-dtype=fp8", "--gpu-memory-utilization=0.8"]]
        cases["experts"] = [str(like_qwen3_30b(model_folder, tmp_path / "experts")), ["--enable-lora"]]
        cases["gpt-oss"] = [str(tiny_layouts / "gpt_oss"), []]
    env = clean_environment(ENGINE_ENV | VLLM_LOCAL_ENV | {"TORCH_COMPILE_DISABLE": "0"})

    output = run(python, ROOT / "e2e/engines/inside/resolve_configs.py", platform, json.dumps(cases), env=env)

    report = json.loads(next(line for line in output.splitlines() if line.startswith('{"own"')))
    own = {*report["own"], *(() if batch else report["own_on_cpu"])}
    # An adapter's type follows the model's, which is our own on a CPU.
    allowed = own | (set() if batch else {"lora_config.lora_dtype"})
    for name, result in report["cases"].items():
        assert {field: pair for field, pair in result["differences"].items() if field not in allowed} == {}, name
        assert result["fields"] > 300
    lora = {field for field in own if field.startswith("lora_config.")}
    assert (
        set(report["cases"]["defaults"]["differences"]) == own - {"structured_outputs_config.reasoning_parser"} - lora
    )
    assert set(report["cases"]["adapters"]["differences"]) >= lora
    if batch:
        assert report["cases"]["defaults"]["batch"] == batch
        slots = {field: ours for field, (ours, _) in report["cases"]["experts"]["differences"].items() if field in lora}
        assert slots == {"lora_config.max_loras": "2", "lora_config.max_cpu_loras": "3"}
        assert report["cases"]["gpt-oss"]["reasoning_parser"] == "openai_gptoss"
