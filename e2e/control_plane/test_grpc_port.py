"""What the API server makes of `frontend.grpcPort`."""

import json
import sys

from e2e.harness.host import run
from e2e.harness.kubectl import llm_deployment


def test_the_api_server_refuses_the_port_of_http(cluster):
    refusal = cluster.apply("default", llm_deployment("chat", model="m", frontend={"grpcPort": 8080}), check=False)

    assert (refusal.returncode != 0, "other than HTTP's 8080" in refusal.stderr) == (True, True)


def test_it_accepts_another_and_the_children_that_serve_it(cluster, tmp_path):
    file = tmp_path / "chat.json"
    file.write_text(json.dumps(llm_deployment("chat", model="m", frontend={"grpcPort": 8033})))
    rendered = run(sys.executable, "-m", "warmroute", "render", file)

    accepted = cluster.kubectl("apply", "--dry-run=server", "-o", "name", "-f", file, "-f", "-", input=rendered)

    assert {"llmdeployment.warmroute.dev/chat", "service/chat", "deployment.apps/chat-frontend"} < set(accepted.split())
