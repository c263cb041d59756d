"""Who may use a real process: API keys, each key's cache, the admin port, the pool's key, and web pages."""

import json
import re

import httpx
import pytest

from e2e.harness.host import wait_until
from e2e.harness.kubectl import llm_deployment

PROMPT = {"prompt": "the secret plan is " * 20, "max_tokens": 1}
REPORTS = ("/metrics", "/internal/v1/demand", "/internal/v1/status")


def ask(url, key=None, **fields):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.post(f"{url}/v1/completions", json=PROMPT | fields, headers=headers)


def cached_tokens(url, key, **fields):
    return ask(url, key, **fields).raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def up(processes, tmp_path):
    def up(*flags, env=None, **spec):
        resource = llm_deployment("chat", model="sim", engine="sim", **spec)
        (tmp_path / "chat.json").write_text(json.dumps(resource))
        return processes.warmroute("up", "chat.json", "--http-port=0", *flags, env=env, cwd=tmp_path)

    return up


def test_keys_follow_their_file_and_each_has_a_cache_of_its_own(up, tmp_path):
    (keys := tmp_path / "keys").write_text("alpha\nbeta\n")
    process = up("--api-keys-file=keys", "--admin-port=0", apiKeySecret={"name": "keys"})
    url, admin = process.url(), process.wait_for(r"admin routes at (http://[\d.:]+\d)")[1]

    assert [ask(url, key).status_code for key in (None, "gamma")] == [401, 401]
    assert [cached_tokens(url, key) > 0 for key in ("alpha", "beta", "alpha", "beta")] == [False, False, True, True]
    # Not even the same salt joins two keys' caches.
    assert [cached_tokens(url, key, cache_salt="s") > 0 for key in ("alpha", "beta", "beta")] == [False, False, True]

    for path in REPORTS:
        assert httpx.get(url + path).status_code == 401
        assert httpx.get(url + path, headers={"authorization": "Bearer alpha"}).status_code == 200
        assert httpx.get(admin + path).status_code == 200
    assert [httpx.get(url + path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert ask(admin).status_code == 404

    keys.write_text("beta\ngamma\n")
    wait_until(lambda: ask(url, "alpha").status_code == 401, "the removed key to be refused")
    assert (ask(url, "gamma").status_code, cached_tokens(url, "beta") > 0) == (200, True)

    keys.unlink()
    wait_until(lambda: ask(url, "beta").status_code == 401, "every key to be refused")
    assert ask(url).status_code == 401
    assert 'warmroute_incidents_total{kind="keys_unreadable"} 1' in httpx.get(f"{admin}/metrics").text
    assert not re.search("alpha|beta|gamma", process.stderr + httpx.get(f"{admin}/metrics").text)


def test_keys_share_a_cache_where_the_resource_says_so(up):
    url = up(env={"WARMROUTE_API_KEYS": "alpha,beta"}, apiKeySecret={"name": "keys", "cacheScope": "Shared"}).url()

    assert [cached_tokens(url, key) > 0 for key in ("alpha", "beta")] == [False, True]


def test_a_web_page_cannot_use_a_server_that_has_no_key(processes):
    flags = ("--allowed-origins=https://app.example", "--allowed-hosts=llm.example", "--admin-port=0")
    process = processes.warmroute("run", "out=sim", "--http-port=0", *flags)
    url, admin = process.url(), process.wait_for(r"admin routes at (http://[\d.:]+\d)")[1]

    def status(**headers):
        plain = {"content-type": "text/plain"}
        return httpx.post(f"{url}/v1/completions", content=json.dumps(PROMPT), headers=plain | headers).status_code

    refused = [{"origin": "https://evil.example"}, {"origin": "null"}, {"host": "evil.example:8080"}]
    # A page whose name now resolves to this machine is of the same origin as the server.
    refused.append({"host": "evil.example", "origin": "http://evil.example", "sec-fetch-site": "same-origin"})
    served = [{}, {"origin": "https://app.example"}, {"origin": url}, {"host": "localhost:1"}, {"host": "LLM.example"}]

    assert [status(**headers) for headers in refused] == [403] * len(refused)
    assert [status(**headers) for headers in served] == [200] * len(served)
    assert httpx.get(f"{admin}/metrics", headers={"host": "evil.example"}).status_code == 403


@pytest.mark.parametrize(
    ("spec", "env", "words"),
    [
        ({"apiKeySecret": {"name": "keys"}}, {}, "put the keys in WARMROUTE_API_KEYS"),
        ({"apiKeySecret": {"name": "keys"}}, {"WARMROUTE_API_KEYS": " "}, "holds no key"),
        ({}, {"VLLM_API_KEY": "hunter2"}, "VLLM_API_KEY is set, but nothing would ask for that key"),
        ({"engineArgs": ["--api-key", "hunter2"]}, {}, "cannot take --api-key: put the keys in"),
    ],
)
def test_up_does_not_start_without_a_key_that_was_asked_for(up, spec, env, words):
    process = up(env=env, **spec)

    assert (process.popen.wait(60), words in process.stderr, "hunter2" in process.stderr) == (1, True, False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("in=http out=sim -- --api-key=hunter2", "cannot take --api-key"),
        ("in=http out=sim -- --ssl-keyfile=key.pem", "the frontend has no TLS"),
        ("in=http out=dyn://a --host=0.0.0.0", "a pool on 0.0.0.0 needs a key"),
        ("in=dyn://a out=sim --host=0.0.0.0", "a pool on 0.0.0.0 needs a key"),
        ("in=dyn://a out=sim --api-keys-file=keys", "--api-keys-file does nothing for in=dyn://a"),
        ("in=http out=sim --api-keys-file=absent", "cannot read the API keys in absent"),
    ],
)
def test_run_does_not_start_more_open_than_it_was_asked_to_be(processes, tmp_path, arguments, words):
    process = processes.warmroute("run", *arguments.split(), env={"WARMROUTE_HTTP_PORT": 0}, cwd=tmp_path)

    assert (process.popen.wait(60), words in process.stderr, "hunter2" in process.stderr) == (1, True, False)
