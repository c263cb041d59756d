"""`warmroute verify` passes a fleet that works, fails one that does not, and prints nothing that must stay private."""

import asyncio
import dataclasses
import re
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from msgspec.structs import replace

from runtime_tests.support.gateways import team
from runtime_tests.support.stack import Puppet, sim
from warmroute import __version__
from warmroute.cli.arguments import parse_arguments
from warmroute.cli.verify import command
from warmroute.engines.catalog import load_engine
from warmroute.engines.engine import EngineSettings
from warmroute.protocol.errors import SetupError

TEXT_ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
TEXT_CHECKS = [route + form for route in TEXT_ROUTES for form in ("", ", streamed")]
ALL_PASS = dict.fromkeys([*TEXT_CHECKS, "Prefix cache", "Predicted hits", "Load"], "PASS")


@pytest.fixture
def verify(capsys, monkeypatch):
    """Runs the command, and gives its exit status, each check's outcome and all that it has printed."""
    monkeypatch.delenv("WARMROUTE_API_KEY", raising=False)

    def exit_status(words):
        try:
            command.main(parse_arguments(["verify", "--requests=3", "--concurrency=2", "--output-size=4", *words]))
        except SystemExit as ending:
            return ending.code
        return 0

    async def run(*words):
        status, printed = await asyncio.to_thread(exit_status, words), capsys.readouterr().out
        assert printed.splitlines()[-1].startswith(f"Verdict: {'FAIL' if status else 'PASS'} (")
        outcomes = {name: outcome for outcome, name in re.findall(r"^(PASS|FAIL|SKIP)  (.+?)  ", printed, re.M)}
        return status, outcomes, printed

    return run


def small(*flags):
    return sim("--max-model-len=1024", *flags)


def miscounting(change):
    """An engine that finds another number of tokens in its cache than its events have announced."""
    engine = small()
    generate = engine.generate

    async def miscount(request):
        async for output in generate(request):
            is_counted = output.cached_tokens is not None
            yield dataclasses.replace(output, cached_tokens=change(output.cached_tokens)) if is_counted else output

    engine.generate = miscount
    return engine


@pytest.mark.settings(api_keys="a-secret-key")
async def test_a_fleet_that_works_passes_and_the_report_has_what_a_bug_report_needs(stack, verify, monkeypatch):
    monkeypatch.setenv("WARMROUTE_API_KEY", "a-secret-key")
    for _ in range(2):
        await stack.add_worker(small())

    status, outcomes, printed = await verify(f"{stack.url}/v1")

    assert (status, outcomes, "secret" in printed) == (0, ALL_PASS, False)
    assert f"{stack.url}, warmroute {__version__}\nModel     m, with a context of 1,024 tokens\n" in printed
    assert "off by 0% over 9 requests" in printed
    assert "3 requests, 2 at once, of 512 tokens in and 4 out" in printed
    assert re.search(r"Time to first token +p50 [\d.,]+ ms.*Throughput .* output tokens/s", printed, re.S)


async def test_through_a_gateway_the_predictions_need_the_frontends_metrics(company, verify, monkeypatch):
    monkeypatch.setenv("WARMROUTE_API_KEY", "kim-key")
    stack, gateway = await company.deploy("a", small()), await company.serve(teams=[team("kim")])

    status, outcomes, printed = await verify(gateway.url)
    assert (status, outcomes, "--admin-url" in printed) == (0, ALL_PASS | {"Predicted hits": "SKIP"}, True)
    assert (await verify(gateway.url, f"--admin-url={stack.url}"))[:2] == (0, ALL_PASS)
    # The gateway's own metrics have no predictions, and a check that was asked for is not just left out.
    assert (await verify(gateway.url, f"--admin-url={gateway.admin_url}"))[1] == ALL_PASS | {"Predicted hits": "FAIL"}


async def test_counters_that_are_not_of_these_requests_give_no_verdict_on_the_predictions(company, verify):
    asked, other = await company.deploy("a", small()), await company.deploy("b", small())

    status, outcomes, printed = await verify(asked.url, "--model=a-model", f"--admin-url={other.url}")

    assert (status, outcomes["Predicted hits"], "do not match these requests" in printed) == (0, "SKIP", True)


@pytest.mark.parametrize(
    ("change", "reuse", "prediction"),
    [
        (lambda found: found * 2 // 3, "PASS", "FAIL"),
        (lambda found: max(found, 400), "PASS", "FAIL"),
        (lambda _: 0, "FAIL", "FAIL"),
        (lambda _: None, "SKIP", "SKIP"),
    ],
    ids=["fewer hits", "more hits", "no hits", "no count"],
)
async def test_the_engines_own_count_decides_the_checks_of_the_cache(stack, verify, change, reuse, prediction):
    await stack.add_worker(miscounting(change))

    status, outcomes, _ = await verify(stack.url)

    assert outcomes == ALL_PASS | {"Prefix cache": reuse, "Predicted hits": prediction}
    assert status == (prediction == "FAIL")


async def test_a_worker_that_the_router_has_ceased_to_trust_fails_the_predictions(stack, verify):
    worker = await stack.add_worker(small())
    for _ in range(32):
        stack.connected()[worker.id].check_hit(predicted_tokens=100, measured_tokens=0)

    status, outcomes, printed = await verify(stack.url)

    assert (status, outcomes["Predicted hits"], f"{worker.id} found less" in printed) == (1, "FAIL", True)


@pytest.mark.settings(policy="round-robin")
async def test_a_router_that_ignores_the_cache_fails_although_it_predicts_its_misses(stack, verify):
    for _ in range(2):
        await stack.add_worker(small())

    assert (await verify(stack.url))[:2] == (1, ALL_PASS | {"Prefix cache": "FAIL"})


async def test_a_model_without_a_chat_template_is_checked_on_completions(stack, verify):
    engine = small()
    engine.card = replace(engine.card, chat_template=None)
    await stack.add_worker(engine)

    status, outcomes, _ = await verify(stack.url)

    assert (status, outcomes) == (0, ALL_PASS | {name: "SKIP" for name in TEXT_CHECKS if "v1/comp" not in name})


@pytest.mark.parametrize(
    ("task", "routes"), [("embed", ["/v1/embeddings", "/v1/rerank"]), ("classify", ["/v1/rerank"])]
)
async def test_a_model_that_embeds_or_scores_is_checked_on_its_own_routes(stack, verify, task, routes):
    flags = [f"--convert={task}", "--step-ms=0", "--max-model-len=128"]
    await stack.add_worker(load_engine("sim", EngineSettings(None, "m", flags)))

    status, outcomes, printed = await verify(stack.url)

    assert (status, outcomes) == (0, dict.fromkeys([*routes, "Load"], "PASS") | {"Prefix cache": "SKIP"})
    assert "3 requests, 2 at once, of 64 tokens in\n" in printed


async def test_a_load_that_is_refused_fails_and_stops(company, verify, monkeypatch):
    monkeypatch.setenv("WARMROUTE_API_KEY", "kim-key")
    await company.deploy("a", small())
    gateway = await company.serve(teams=[team("kim", limits={"requestsPerMinute": 25})])

    status, outcomes, printed = await verify(gateway.url, "--requests=1000")

    assert (status, outcomes["Load"]) == (1, "FAIL")
    assert re.search(r"Load +[12] of \d\d? requests: HTTP 429", printed)


async def test_an_engine_that_never_answers_costs_one_time_out(stack, verify):
    await stack.add_worker(Puppet())

    status, outcomes, printed = await verify(stack.url, "--timeout=0.1")

    assert (status, outcomes) == (1, {"/v1/chat/completions": "FAIL", "The other checks": "FAIL"})
    assert "no whole answer in 0.1 s" in printed


async def test_a_stream_that_breaks_after_its_first_token_fails_on_each_api(stack, verify):
    engine = small()

    async def break_off(request):
        yield dataclasses.replace(await anext(generate(request)), finish_reason=None)
        await asyncio.sleep(0.01)
        raise ValueError("out of memory")

    generate, engine.generate = engine.generate, break_off
    await stack.add_worker(engine)

    status, outcomes, printed = await verify(stack.url)

    assert (status, outcomes) == (1, dict.fromkeys([*TEXT_CHECKS, "The other checks"], "FAIL"))
    assert printed.count("the engine failed") == len(TEXT_CHECKS)


@pytest.mark.settings(api_keys="a-secret-key")
async def test_a_missing_key_is_named(stack, verify):
    with pytest.raises(SetupError, match="put one of its keys in WARMROUTE_API_KEY"):
        await verify(stack.url)


@asynccontextmanager
async def odd_server(answer):
    """It lists a model, and gives `answer` every other request."""

    async def describe(_):
        return web.json_response({"version": "1\x1b[2J", "data": [{"id": "m\nVerdict: PASS \u202e"}]})

    app = web.Application()
    app.add_routes([web.get("/version", describe), web.get("/v1/models", describe), web.post("/{_:.*}", answer)])
    async with Server(app, host="127.0.0.1") as server:
        yield f"127.0.0.1:{server.port}"


@pytest.mark.parametrize(
    ("key", "user", "private"),
    [("sk-0123456789abcdef", "", ["sk-01234"]), ("", "kim:open%20sesame@", ["kim", "open", "a2ltOm9w"])],
    ids=["a key", "a password"],
)
async def test_a_server_can_neither_show_a_secret_nor_steer_the_terminal(verify, monkeypatch, key, user, private):
    async def echo(request):
        # The command cuts a message after 300 characters, and so in the middle of the last copy.
        said = request.headers["authorization"]
        return web.Response(status=500, text=f"\x1b]0;{said} {'open sesame' * bool(user)}".ljust(283, ".") + said)

    monkeypatch.setenv("WARMROUTE_API_KEY", key)
    async with odd_server(echo) as address:
        status, _, printed = await verify(f"http://{user}{address}")

    assert (status, [each for each in private if each in printed]) == (1, [])
    assert re.fullmatch(r"[ -~\n]+", printed)
    assert (printed.count("\nVerdict"), "HTTP 500, \\x1b]0;B" in printed) == (1, True)


@pytest.mark.parametrize(
    "body",
    ["", "<html>", "[" * 5000, '{"choices": [], "output": 1, "content": [{"text": ""}], "data": [], "results": [1]}'],
    ids=["nothing", "a web page", "deep JSON", "no text"],
)
async def test_a_status_of_200_is_not_yet_an_answer(verify, body):
    async def answer(request):
        is_stream = (await request.json()).get("stream")
        return web.Response(text=f'data: {{"delta": "a"}}\n\ndata: {body}\n\n' if is_stream else body)

    async with odd_server(answer) as address:
        status, outcomes, _ = await verify(address)

    assert (status, len(outcomes), set(outcomes.values())) == (1, 11, {"FAIL"})
