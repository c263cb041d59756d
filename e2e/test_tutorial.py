"""The first steps of docs/tutorial.md give what the page says that they give."""

import json
import re
import shlex
import shutil
import sys

import pytest

from e2e.harness.docs import documented
from e2e.harness.host import ROOT, require, run

PAGE = "tutorial.md"


@pytest.mark.timeout(180)
def test_the_second_question_follows_its_document_to_the_worker_that_has_it_cached(processes):
    require(shutil.which("curl"), "curl is not installed")
    (start,) = documented(PAGE, "warmroute up")
    url = processes.warmroute(*shlex.split(start)[1:], "--http-port=0", cwd=ROOT).url()

    def outputs(words):
        commands = [command.replace("http://127.0.0.1:8080", url) for command in documented(PAGE, words)]
        return [run("bash", "-c", re.sub("^warmroute", f"{sys.executable} -m warmroute", each)) for each in commands]

    (hello,), answers, (status,) = map(outputs, ("/v1/chat/completions", "/v1/completions", "warmroute status http"))

    assert len(json.loads(hello)["choices"][0]["message"]["content"].split()) == 8
    (worker,) = {re.search(r"x-warmroute-worker: (\S+)", answer)[1] for answer in answers}
    counts = [re.search(r'"cached_tokens":\d+', answer)[0] for answer in answers]
    assert counts == re.findall(r'"cached_tokens":\d+', (ROOT / "docs" / PAGE).read_text())
    assert re.search(rf"^{worker} +serving", status, re.M)
