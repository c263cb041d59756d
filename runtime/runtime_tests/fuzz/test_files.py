"""Whatever a trace or a batch's input holds, it is read or refused in one line."""

import json
import math

import pytest

from runtime_tests.fuzz.bodies import CHAT, GENERATING
from runtime_tests.support.fuzzing import Fuzzer, without_hanging
from runtime_tests.support.stack import sim
from warmroute.bench.traces import read_trace
from warmroute.local.client import LocalClient
from warmroute.local.inputs.batch import BatchJob
from warmroute.local.inputs.batch_lines import split_result
from warmroute.protocol.errors import SetupError

MOONCAKE = [{"timestamp": at, "input_length": 600, "output_length": 5, "hash_ids": [1, "b"]} for at in (0, 90_000)]
_TURNS = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
SHAREGPT = [{"conversations": _TURNS}, {"system": "Be brief.", "conversations": _TURNS * 2}]
_RECORD = {"id": "a", "model": "m", "arrived_at": 1.7e9, "hash_key_id": "k"}
_RECORD["prompts"] = [{"tokens": 300, "answers": [5, 6], "hashes": "a.b"}]
_LOGGED = {"level": "INFO", "logger": "warmroute.requests", "message": "request", **_RECORD}
_DATES = [
    ("2023-11-16 18:17:03.9799600", "2023-11-16T18:17:04"),
    ("0001-01-01T00:00:00+01:00", "0001-01-01T00:00:01Z"),
    ("11/16/2023 6:17:03 PM", "11/17/23 6:17:04 AM"),
    ("16.11.2023 18:17:03,5 UTC+01:00", "16 Nov 2023 18:17:04 GMT"),
]
AZURE = [
    [["TIMESTAMP", "ContextTokens", "GeneratedTokens"], [one, "4,808", 10], [other, 31, 8]] for one, other in _DATES
]
BURSTGPT = [
    ["Timestamp", "Session ID", "Model", "Request tokens", "Response tokens"],
    [5, "a", "GPT-4", 472, 18],
    ["45,5", "a", "GPT-4", "1 087", 0],
    [118.5, "a", "GPT-4", 900, "2e1"],
]


def as_lines(items):
    return "\n".join(map(json.dumps, as_list(items)))


def as_table(rows, separator=","):
    return "\n".join(separator.join(f'"{cell}"' for cell in as_list(row)) for row in as_list(rows))


def as_text_log(records):
    def line(record):
        fields = record.items() if isinstance(record, dict) else ()
        pairs = [f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in fields]
        return f"[frontend] 2024-01-01 00:00:00 INFO request {' '.join(pairs)}"

    return "\n".join(map(line, as_list(records)))


def as_list(value):
    return value if isinstance(value, list) else [value]


TRACES = {
    "Mooncake": ([MOONCAKE], as_lines),
    "ShareGPT": ([SHAREGPT], as_lines),
    "an array": ([MOONCAKE, SHAREGPT], json.dumps),
    "a text log": ([[_RECORD, _RECORD]], as_text_log),
    "a JSON log": ([[_LOGGED, {"log": json.dumps(_LOGGED)}, {"line": as_text_log([_RECORD])}]], as_lines),
    "Azure": (AZURE, as_table),
    "BurstGPT": ([BURSTGPT], lambda rows: as_table(rows, ";")),
}


@pytest.mark.parametrize(("seeds", "write"), TRACES.values(), ids=TRACES)
def test_a_damaged_trace_is_read_or_refused(tmp_path, seeds, write, capsys):
    fuzzer, path, read = Fuzzer(seeds), tmp_path / "trace", 0

    for number in fuzzer.examples(150):
        value = fuzzer.value() if number % 2 else fuzzer.random.choice(seeds)
        content = write(value).encode(errors="backslashreplace")
        path.write_bytes(content := fuzzer.sometimes_damaged(content) if number % 2 else fuzzer.damaged(content))
        options = fuzzer.random.choice(({}, {}, {"limit": 1}, {"time_unit": "s"}))
        with fuzzer.trying(content, SetupError):
            requests = read_trace(path, **options)
            read += 1
            assert all(0 <= each.at_s < math.inf and each.prompt_tokens > 0 < each.output_tokens for each in requests)
        path.unlink()
        capsys.readouterr()

    fuzzer.assert_no_finds()
    assert read


_PARAMS = [{name: value for name, value in body.items() if name != "messages"} for body in CHAT]
BATCH_LINES = {
    "ours": [{"text": "Hello", "id": 1, "max_tokens": 3, **params} for params in _PARAMS],
    "OpenAI's": [
        {"custom_id": "a", "method": "POST", "url": path, "body": body | {"stream": False}}
        for path, bodies in GENERATING.items()
        for body in bodies
    ],
}


@pytest.mark.parametrize("seeds", BATCH_LINES.values(), ids=BATCH_LINES)
async def test_a_damaged_batch_is_refused_or_has_a_result_for_each_line(stack, tmp_path, seeds, capsys):
    await stack.add_worker(sim("--max-model-len=1024"))
    fuzzer, client = Fuzzer(seeds), LocalClient(stack.frontend, "m", {})
    source, output, outcomes = tmp_path / "input.jsonl", tmp_path / "output.jsonl", set()
    first = json.dumps(seeds[0] | {"custom_id": "first"}).encode()

    for _ in fuzzer.examples(30):
        source.write_bytes(content := b"%b\n%b\n" % (first, fuzzer.json()))
        output.unlink(missing_ok=True)
        with fuzzer.trying(content, SetupError):
            batch = BatchJob(source, output, 2, {})
            with fuzzer.trying(content, SetupError):
                async with without_hanging():
                    await batch.run(client)
            results = output.read_bytes().splitlines()
            assert len(results) == len(batch._lines), "a line has no result"
            # A later run reads them in this way.
            outcomes |= {split_result(result)[1] for result in results}
        capsys.readouterr()

    fuzzer.assert_no_finds()
    assert (outcomes, stack.incidents()) == ({True, False}, {})
