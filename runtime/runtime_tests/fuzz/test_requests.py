"""Whatever its body, a request gets an answer or a refusal that names the cause, from a frontend or a gateway."""

import gzip
import re

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from runtime_tests.fuzz.bodies import GENERATING, POOLING
from runtime_tests.support.chats import TEMPLATES
from runtime_tests.support.fuzzing import Fuzzer
from runtime_tests.support.gateways import key_of, team
from warmroute.engines.catalog import load_engine
from warmroute.engines.engine import EngineSettings
from warmroute.frontend.apis.bodies import decode_json_text
from warmroute.frontend.apis.routes import HTTP_APIS
from warmroute.frontend.auth import Caller
from warmroute.frontend.preprocess.encoder import PromptEncoder
from warmroute.frontend.preprocess.prompts import prepare_prompts
from warmroute.frontend.settings import FrontendSettings
from warmroute.gateway.bodies import lenient_outline, quick_outline, text_bytes
from warmroute.protocol.errors import RequestError
from warmroute.protocol.requests import TokenRequest

BODIES = GENERATING | POOLING
BODY_TYPES = {route.path: route.body for api in HTTP_APIS for route in api.routes}


def engine_for(path, template):
    flags = ["--convert=embed"] if path in POOLING else [f"--chat-template={TEMPLATES / template}_style.jinja"]
    quick = ["--step-ms=0", "--prefill-us-per-token=0", "--max-model-len=2048"]
    return load_engine("sim", EngineSettings(None, "m", [*quick, *flags]))


def fuzzer_for(path):
    schema = BODY_TYPES[path].model_json_schema()
    shapes = [schema, *schema.get("$defs", {}).values()]
    return Fuzzer(BODIES[path], {name for shape in shapes for name in shape.get("properties", ())})


def problem_of(response):
    """Returns None for an answer or a clear refusal."""
    if response.status_code == 200:
        if response.headers["content-type"] == "application/json":
            return None if response.json() else "an empty answer"
        is_whole = re.search(r"\[DONE]|event: (message_stop|response\.(completed|incomplete))", response.text[-9000:])
        return None if is_whole or "event: response.incomplete" in response.text else response.text[-200:]
    is_clear = response.status_code in (400, 404, 413) and response.json()["error"]["message"]
    return None if is_clear else f"HTTP {response.status_code}"


@pytest.mark.parametrize("path", BODIES)
async def test_a_damaged_body_gets_an_answer_or_a_refusal(company, path, caplog):
    """Each deployment has another template. The gateway's team has limits, so that it reads all that it can."""
    templates = ["qwen"] if path in POOLING else ["qwen", "llama3", "mistral", "gemma"]
    stacks = [await company.deploy(name, engine_for(path, name)) for name in templates]
    targets = [{"deployment": name} for name in templates]
    teams = [team("kim", limits={"tokensPerMinute": 10**9})]
    gateway = await company.serve(teams=teams, models=[{"name": "m", "targets": targets}])
    fuzzer, statuses = fuzzer_for(path), set()

    for _ in fuzzer.examples(30):
        body, headers = fuzzer.json(), key_of("kim")
        server = fuzzer.random.choice([*stacks, gateway])
        if server is gateway and body.startswith(b'{"'):
            body = b'{"model": "m", ' + body[1:]
        sent = body
        if fuzzer.random.random() < 0.05:
            sent, headers["content-encoding"] = fuzzer.sometimes_damaged(gzip.compress(body, mtime=0)), "gzip"
        caplog.clear()
        with fuzzer.trying(body):
            response = await server.client.post(path, content=sent, headers=headers)
            statuses.add(response.status_code)
            if problem := problem_of(response):
                fuzzer.note(f"{problem} {re.sub('[0-9a-f]{8,}', '', caplog.text[-300:])}", body, response.text[:300])

    fuzzer.assert_no_finds()
    assert {200, 400} <= statuses


@pytest.mark.parametrize("path", [path for path in GENERATING if hasattr(BODY_TYPES[path], "to_input")])
def test_a_damaged_body_becomes_requests_that_a_worker_can_read_or_is_refused(path):
    """This needs no socket, and so tries far more. The cards are also those of engines that render chats themselves."""
    fuzzer, card, prepared = fuzzer_for(path), engine_for(path, "qwen").card, 0
    kinds = [{"tool_parser": "hermes", "takes_media": True}, {"renders_chats": True}, {"answers_chats": True}]
    encoders = [PromptEncoder(replace(card, **fields)) for fields in kinds]

    for _ in fuzzer.examples(150):
        with fuzzer.trying(body := fuzzer.json(), RequestError):
            generation = BODY_TYPES[path].parse(decode_json_text(body)).to_input()
            # The request's context refuses more before it prepares any.
            if generation.n <= FrontendSettings.choices:
                for prompt in prepare_prompts(generation, fuzzer.random.choice(encoders), Caller("kim")):
                    request = replace(prompt.choices[-1], token_ids=list(prompt.choices[-1].token_ids))
                    assert msgpack.decode(msgpack.encode(request), type=TokenRequest) == request
                    prepared += 1

    fuzzer.assert_no_finds()
    assert prepared


def test_a_gateway_outlines_any_body_or_refuses_it():
    fuzzer = Fuzzer([body for bodies in BODIES.values() for body in bodies], ["prompt_cache_key"])

    for _ in fuzzer.examples(600):
        with fuzzer.trying(body := fuzzer.json(), RequestError):
            outline = quick_outline(body) or lenient_outline(body)
            assert isinstance(outline.conversation(), bytes)
            assert min(outline.choices, outline.output_limit or 1) > 0
            assert 0 < text_bytes(body) <= len(body)

    fuzzer.assert_no_finds()
