"""vLLM and transformers on a real model, held against `vllm serve`."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from e2e.harness.api import client, total, user
from e2e.harness.engines import ENGINE_ENV, VLLM_ARGS
from e2e.harness.host import ROOT, free_port, run, wait_until
from e2e.harness.kubectl import llm_deployment
from e2e.harness.processes import Processes, clean_environment, survivors

pytestmark = pytest.mark.heavy

STORY = "The lighthouse keeper climbed the stairs, trimmed the wick and wrote the weather in the log. " * 20
CONVERSATION = [user("Name a fruit."), {"role": "assistant", "content": "A pear."}, user("And another?")]
REQUESTS = {
    "an answer that ends by itself": {"messages": [user("What is the capital of France?")]},
    "a system prompt": {"messages": [{"role": "system", "content": "Answer in verse."}, user("What is rain?")]},
    "a second turn": {"messages": CONVERSATION},
    "content parts": {"messages": [user([{"type": "text", "text": "Add"}, {"type": "text", "text": "2 and 3."}])]},
    "characters of several tokens": {"messages": [user("Repeat this exactly: 東京は晴れ 🌞🌧️")]},
    "digits and spaces": {"prompt": "In 1987,  12345 + 67890 =   80235\n\n   42 and\t\t7"},
    "code": {"prompt": "def fibonacci(n):\n    "},
    "a long prompt": {"prompt": STORY},
    "the long prompt, cached": {"prompt": STORY + "One night,"},
    "token ids": {"prompt": [504, 3575, 282, 4649, 314]},
    "a story": {"prompt": "Once upon a time"},
    "a stop string of several tokens": {"prompt": "1, 2, 3, 4,", "stop": ["7, 8", "never"]},
    "a stop string that is kept": {"prompt": "1, 2, 3, 4,", "stop": ", 7", "include_stop_str_in_output": True},
    "a stop token": {"prompt": "The colours of the rainbow are", "stop_token_ids": [28]},
    "past the end": {"messages": [user("Say hi.")], "ignore_eos": True, "skip_special_tokens": False},
    "a list of prompts": {"prompt": ["The sea is", "A cat is"], "max_tokens": 8},
}


def ask(url, fields):
    """Each choice's text and finish reason, and the token counts."""
    route = "chat/completions" if "messages" in fields else "completions"
    response = httpx.post(
        f"{url}/v1/{route}", json={"model": "m", "temperature": 0, "max_tokens": 24, **fields}, timeout=180
    )
    assert response.status_code == 200, response.text
    choices, usage = response.json()["choices"], response.json()["usage"]
    texts = [(c["message"]["content"] if "message" in c else c["text"], c["finish_reason"]) for c in choices]
    return texts, usage["prompt_tokens"], usage["completion_tokens"]


@pytest.fixture(scope="module")
def python(engine_environment):
    return engine_environment / "bin/python"


@pytest.fixture(scope="module")
def servers(python, model_folder, tmp_path_factory):
    """`vllm serve` and warmroute on both engines, loading side by side."""
    folder, port = tmp_path_factory.mktemp("p"), free_port()
    with Processes(folder) as processes:
        flags = [f"--port={port}", "--host=127.0.0.1", "--served-model-name=m", "--dtype=float32", *VLLM_ARGS]
        # What a worker sets for itself.
        local = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        local |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        peer = processes.start(python.with_name("vllm"), "serve", model_folder, *flags, env=ENGINE_ENV | local)
        ours = {
            engine: processes.warmroute(
                *("run", f"out={engine}", f"--model={model_folder}", "--name=m", "--http-port=0", "--", *VLLM_ARGS),
                python=python,
                env=ENGINE_ENV,
            )
            for engine in ("vllm", "transformers")
        }
        peer.wait_for("Application startup complete", 600)
        yield {"vllm serve": f"http://127.0.0.1:{port}"} | {engine: each.url(600) for engine, each in ours.items()}


@pytest.mark.parametrize("fields", REQUESTS.values(), ids=REQUESTS)
def test_greedy_text_and_token_counts_equal_those_of_vllm_serve(servers, fields):
    with ThreadPoolExecutor() as pool:
        answers = dict(zip(servers, pool.map(ask, servers.values(), [fields] * 3), strict=True))

    assert answers == dict.fromkeys(servers, answers["vllm serve"])


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.8, "seed": 5, "top_p": 0.9, "n": 2},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {"504": -100}},
        {"min_tokens": 20},
    ],
)
def test_what_only_vllm_can_do_equals_vllm_serve_and_is_refused_by_transformers(servers, fields):
    fields = {"messages": [user("Name a colour.")], **fields}

    assert ask(servers["vllm"], fields) == ask(servers["vllm serve"], fields)

    refusal = httpx.post(f"{servers['transformers']}/v1/chat/completions", json=fields)
    assert refusal.status_code == 400
    assert refusal.json()["error"]["param"] in fields


def test_vllms_own_metrics_and_salted_events_come_through(servers):
    url = servers["vllm"]
    for salt in ("a", "b", "a"):
        ask(url, {"prompt": STORY[:400], "cache_salt": salt, "max_tokens": 2})

    assert total(url, "vllm:prefix_cache_hits_total") == total(url, "warmroute_cached_tokens_total") > 0
    assert total(url, "warmroute_predicted_cached_tokens_total") == total(url, "warmroute_cached_tokens_total")


def test_the_engine_contract_and_the_text_stage_hold_in_the_workers_environment(python, model_folder):
    files = ["e2e/in_engine_environment.py", "runtime/runtime_tests/test_text.py"]
    env = clean_environment(ENGINE_ENV | {"MODEL_FOLDER": model_folder})

    output = run(python, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", *files, cwd=ROOT, env=env)

    assert "skipped" not in output


def test_up_picks_vllm_survives_the_death_of_its_engine_and_leaves_no_process(
    python, model_folder, processes, tmp_path
):
    resource = llm_deployment("chat", model=str(model_folder), servedModelName="m", engineArgs=VLLM_ARGS)
    (tmp_path / "chat.json").write_text(json.dumps(resource))
    up = processes.warmroute("up", tmp_path / "chat.json", "--http-port=0", python=python, env=ENGINE_ENV)
    completions = client(up.url(600)).completions
    request = {"model": "m", "prompt": "Once upon a time", "temperature": 0, "max_tokens": 60}
    expected = completions.create(**request).choices[0].text

    chunks = completions.create(**request, stream=True)
    (engine,) = (process for process in up.descendants() if "EngineCore" in process.name())
    engine.kill()

    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert total(up.url(), "warmroute_stream_moves_total") == 1
    children = up.descendants()
    assert up.end(signal.SIGINT) == 0
    wait_until(lambda: not survivors(children), "the processes to go", 2)


@pytest.mark.parametrize(
    ("engine", "arguments", "words"),
    [
        ("vllm", ["--", "--max-model-lem=5"], "unrecognized arguments: --max-model-lem"),
        ("vllm", ["--model=/absent/model"], "the model folder /absent/model does not exist"),
        ("transformers", ["--", "--max-model-len=1m"], "reads at most 8192 tokens"),
    ],
)
def test_an_engine_that_cannot_start_ends_with_the_cause(python, model_folder, processes, engine, arguments, words):
    command = ["run", f"out={engine}", "--http-port=0", f"--model={model_folder}", *arguments]
    process = processes.warmroute(*command, python=python, env=ENGINE_ENV)

    assert process.popen.wait(300) == 1
    assert words in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr
