"""What the worker makes of a command line, and of models that start in an unusual way or not at all."""

import os
import shutil
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import transformers
import vllm
from vllm.compilation.caching import compute_env_and_config_hashes

from e2e.harness.engines import VLLM_ARGS
from runtime_tests.support.stack import Stack, text_of
from warmroute.engines.cache_volume import keep_kernels_on
from warmroute.engines.catalog import load_engine
from warmroute.engines.engine import EngineSettings
from warmroute.engines.start_timer import StartTimer
from warmroute.engines.vllm import failed_start, transfers
from warmroute.engines.vllm.arguments import parse_serve_flags
from warmroute.engines.vllm.cache import VllmCache
from warmroute.engines.vllm.config import serve_config
from warmroute.engines.vllm.phases import PHASE_WORDS
from warmroute.protocol.errors import SetupError

pytestmark = pytest.mark.timeout(300)
TINY = Path(os.environ["LAYOUTS_FOLDER"], "only_sliding")


def test_the_flags_of_vllms_http_server_are_named_in_a_warning_and_the_others_take_effect(caplog, tmp_path):
    (file := tmp_path / "serve.yaml").write_text("model: m\nmax-num-seqs: 7\nseed: 1\nuvicorn-log-level: debug\n")
    words = ["--host", "0.0.0.0", "--port=8000", f"--config={file}", "--seed=2", "--served-model-name", "a", "b"]
    words += [
        "--default-chat-template-kwargs.enable_thinking=false",
        "--extra-stop=END",
        "--enable-prompt-tokens-details",
    ]

    parsed, chat_flags = parse_serve_flags("m", words, {})

    assert (parsed.max_num_seqs, parsed.seed, parsed.served_model_name) == (7, 2, ["a", "b"])
    assert (chat_flags.default_chat_template_kwargs, chat_flags.extra_stop) == ({"enable_thinking": False}, ["END"])
    assert "ignoring --host --port --uvicorn-log-level:" in caplog.text


@pytest.mark.parametrize(
    ("words", "text", "remedy"),
    [
        ([], "api-key: secret", "apiKeySecret"),
        ([], "model: other", "another model"),
        ([], "api-key: [secret", "not a YAML mapping"),
        (["--lora-mod", "a=secret"], "seed: 1", "list them in adapters"),
        (["-dp=2", "-dpn", "1"], "seed: 1", "runs all its ranks itself"),
        (["--enforce-eager", "secret"], "seed: 1", "belongs to no flag"),
    ],
)
def test_a_flag_that_we_own_is_refused_in_a_file_and_cut_short_too(tmp_path, words, text, remedy):
    (file := tmp_path / "serve.yaml").write_text(text)

    with pytest.raises(SetupError, match=remedy) as caught:
        parse_serve_flags("m", [*words, "--config", str(file)], {})

    assert "secret" not in str(caught.value).replace("apiKeySecret", "").replace("the Secret", "")


def test_a_release_that_has_not_been_tested_says_so(monkeypatch, caplog):
    serve_config(str(TINY), "m", [], None)
    assert "has not been tested" not in caplog.text

    monkeypatch.setattr(vllm, "__version__", "9.9.0")
    serve_config(str(TINY), "m", [], None)

    assert "vLLM 9.9.0 has not been tested" in caplog.text


def test_the_runner_for_gpus_logs_the_words_that_mark_the_phases():
    source = (Path(vllm.__file__).parent / "v1/worker/gpu/model_runner.py").read_bytes()

    assert [PHASE_WORDS[phase] in source for phase in ("load", "compile")] == [True, True]


@pytest.mark.parametrize("role", [None, "prefill"])
def test_two_pods_with_one_cache_volume_have_one_key_for_their_compiled_model(monkeypatch, tmp_path, role):
    monkeypatch.setattr(transfers, "check_nixl", lambda: None)

    def key(host):
        with mock.patch.dict(os.environ, VLLM_HOST_IP=host), closing(VllmCache()) as cache:
            keep_kernels_on(tmp_path, os.environ)
            config = serve_config(str(TINY), "m", VLLM_ARGS, cache.events_config, role=role, host=host)
            return compute_env_and_config_hashes(config.resolved)[:2]

    assert key("127.0.0.1") == key("127.0.0.2")


def test_a_start_that_fails_in_a_process_of_the_engines_gives_vllms_own_error(tmp_path):
    shutil.copytree(TINY, broken := tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(bytes(100))

    with pytest.raises(SetupError, match=r"could not start .*: SafetensorError: .*header"):
        load_engine("vllm", EngineSettings(str(broken), "m", [*VLLM_ARGS, "--distributed-executor-backend=mp"]))


@pytest.mark.asyncio
async def test_a_tokenizer_that_exists_only_as_python_code_is_run_by_the_worker(tmp_path, monkeypatch):
    # This start is also the one whose phases are checked. The process has had others before it.
    monkeypatch.setattr(failed_start, "START", timer := StartTimer())
    shutil.copytree(TINY, folder := tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(folder)
    # A model of the Mistral family would get that family's tokenizer.
    config = transformers.LlamaConfig.from_pretrained(folder).to_dict() | {"architectures": ["LlamaForCausalLM"]}
    transformers.LlamaConfig(**config | {"model_type": "llama"}).save_pretrained(folder)
    only_x = {"allowed_token_ids": tokenizer.encode("x", add_special_tokens=False), "max_tokens": 3}

    with closing(load_engine("vllm", EngineSettings(str(folder), "m", VLLM_ARGS))) as engine:
        async with Stack() as stack:
            await stack.add_worker(engine)
            chat = (await stack.chat("né", return_token_ids=True, **only_x)).json()
            completion = await stack.complete("né", echo=True, **only_x)
            tokens = await stack.client.post("/tokenize", json={"messages": [{"role": "user", "content": "né"}]})

    assert list(timer.report().seconds) == ["init", "load", "compile", "warm-up"]
    assert engine.card.tokenizer_json == ""
    assert chat["prompt_token_ids"] == tokens.json()["tokens"] == tokenizer.encode("né!", add_special_tokens=False)
    assert (chat["choices"][0]["message"]["content"], text_of(completion)) == ("xxx", "néxxx")
    assert completion.json()["usage"]["prompt_tokens"] == len(tokenizer.encode("né"))
