"""vLLM's own parser takes the flags that the example of each well-known model gives its worker."""

import pytest
import yaml
from vllm.tokenizers import TokenizerRegistry

from e2e.harness.host import ROOT
from warmroute.engines.vllm.arguments import parse_serve_flags
from warmroute.engines.vllm.chats import VllmChats
from warmroute.spec.commands import engine_arguments
from warmroute.spec.validation import parse_spec


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/models/*.yaml")), ids=lambda path: path.name)
def test_vllm_reads_every_flag_of_a_well_known_model_and_has_its_parsers(example, caplog):
    spec = parse_spec(yaml.safe_load(example.read_text())["spec"])
    words = engine_arguments(spec, gpus=spec.worker_gpus, volume_folder="")

    parsed, chat_flags = parse_serve_flags(spec.model, words, {})
    VllmChats.check_names(chat_flags)

    assert parsed.tensor_parallel_size == spec.worker.gpus
    assert parsed.max_model_len, "the example has to state the context for which it was sized"
    assert parsed.tokenizer_mode in ("auto", *TokenizerRegistry.tokenizers)
    assert "ignoring" not in caplog.text
