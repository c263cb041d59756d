"""`warmroute status` for a resource. No pod runs here, so e2e/pods has the frontends that answer."""

import json
import re
import time

import pytest

from e2e.harness.host import CHART, free_port, wait_until
from e2e.harness.kubectl import llm_deployment
from e2e.observing.page import commands


@pytest.fixture
def status(cluster, processes):
    def run(*arguments, kubeconfig=cluster.kubeconfig):
        process = processes.warmroute("status", *arguments, env={"KUBECONFIG": kubeconfig})
        process.popen.wait(60)
        return process

    return run


def error_of(process):
    assert (process.popen.returncode, process.stdout) == (1, ""), process.stderr
    (line,) = process.stderr.splitlines()
    return line


def edited_kubeconfig(cluster, path, old, new):
    path.write_text(cluster.kubeconfig.read_text().replace(old, new))
    return path


def test_the_last_scaling_is_shown_and_outlasts_the_operator(cluster, namespace, start_operator, status):
    def resource():
        return cluster.get("-n", namespace, "llmd/chat")

    def scale(wanted, **spec):
        cluster.apply(namespace, llm_deployment("chat", model="m", **spec))
        wait_until(lambda: resource().get("status", {}).get("desiredReplicas") == wanted, f"{wanted} workers")
        return resource()["status"].get("lastScale")

    first = start_operator(f"--namespace={namespace}")
    assert scale(1) is None
    assert scale(3, replicas=3)["reason"] == "set by spec.replicas"
    scale(3, autoscaling={"maxReplicas": 8})
    last = scale(2, autoscaling={"maxReplicas": 2})
    first.kill()
    # So that a time written anew would differ.
    time.sleep(1)
    start_operator(f"--namespace={namespace}")
    cluster.patch(namespace, "chat", revision="next")
    wait_until(lambda: resource()["status"]["observedGeneration"] == resource()["metadata"]["generation"], "a pass")

    shown = json.loads(status("llmd/chat", "-n", namespace, "--json").stdout)
    assert shown["resource"]["last_scale"] == last
    assert last == {"time": last["time"], "from": 3, "to": 2, "reason": "the limits have changed"}
    assert {frontend["error"] for frontend in shown["frontends"]} == {"its pod is Pending"}
    text = status("chat", "-n", namespace).stdout
    assert "Ready        no (Starting)" in text
    assert "0 of 2 ready, autoscaled between 1 and 2" in text
    assert " s ago: the limits have changed" in text
    assert re.search(r"Starting +chat-worker-\S+: node for \d+ s", text)
    assert resource()["status"]["starting"]["phase"] == "node"


def test_the_documented_role_is_needed_and_is_enough(cluster, namespace, operator, status):
    cluster.apply(namespace, llm_deployment("sim", model="m"))
    (pod,) = wait_until(
        lambda: cluster.names("-n", namespace, "pods", "-l", "app.kubernetes.io/component=frontend"), "the frontend"
    )
    # With no address, so the API server refuses to pass the request on, but only after it has checked the rights.
    running = json.dumps({"status": {"phase": "Running"}})
    cluster.kubectl("patch", "-n", namespace, pod, "--subresource=status", "--type=merge", "-p", running)
    cluster.kubectl("create", "serviceaccount", "reader", "-n", namespace)
    reader = cluster.kubeconfig_for("reader", cluster.kubectl("create", "token", "reader", "-n", namespace).strip())
    (documented,) = commands("warmroute status sim", {"team": namespace})

    def grant(role):
        binding = (f"--role={role}", f"--serviceaccount={namespace}:reader")
        cluster.kubectl("create", "rolebinding", role, "-n", namespace, *binding)
        return status(*documented[1:], kubeconfig=reader)

    cluster.kubectl("create", "role", "less", "-n", namespace, "--verb=get,list", "--resource=llmdeployments,pods")
    assert error_of(grant("less")).endswith(f"get on pods/proxy in {namespace}")
    cluster.kubectl(*commands("kubectl create role", {"team": namespace})[0])
    shown = grant("warmroute-status")

    assert (shown.popen.returncode, shown.stderr) == (0, "")
    assert "0 of 1 answered" in shown.stdout
    assert f"without {pod.removeprefix('pod/')}: " in shown.stdout


def test_the_namespace_is_that_of_the_first_kubeconfigs_context(cluster, namespace, status, tmp_path):
    cluster.apply(namespace, llm_deployment("chat", model="m"))
    context = {"name": "mine", "context": {"cluster": "test", "user": "test", "namespace": namespace}}
    (tmp_path / "mine").write_text(json.dumps({"current-context": "mine", "contexts": [context]}))
    both = f"{tmp_path / 'mine'}:{cluster.kubeconfig}"

    assert "no operator has seen it yet" in status("chat", kubeconfig=both).stdout
    assert error_of(status("chta", kubeconfig=both)).endswith(f"{namespace}: use chat, or give its namespace with -n")
    assert "in the namespace default" in error_of(status("chat", "--context=test", kubeconfig=both))


def test_a_cluster_that_cannot_be_used_is_one_line(cluster, status, tmp_path):
    server = json.loads(cluster.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
    away = edited_kubeconfig(cluster, tmp_path / "away", server, f"https://127.0.0.1:{free_port()}")

    assert "cannot reach https://127.0.0.1" in error_of(status("chat", kubeconfig=away))
    assert "log in" in error_of(status("chat", kubeconfig=cluster.kubeconfig_for("stranger", "expired")))
    assert "--context" in error_of(status("chat", "--context=unknown"))


def test_the_documented_upgrade_installs_the_dashboard(cluster):
    (upgrade,) = commands("helm upgrade", {"charts/warmroute": CHART})
    # The Prometheus operator's kinds, without their schemas.
    for kind in ("PodMonitor", "PrometheusRule"):
        plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
        spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "versions": [version]}
        crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        crd["metadata"] = {"name": f"{plural}.monitoring.coreos.com"}
        cluster.apply("default", crd | {"spec": spec | {"names": {"kind": kind, "plural": plural}}})
        cluster.kubectl("wait", "--for=condition=Established", f"crd/{crd['metadata']['name']}")

    cluster.helm(*upgrade)

    (found,) = cluster.get("-n", "warmroute", "configmaps", "-l", "grafana_dashboard=1")["items"]
    assert found["data"]["warmroute.json"] == (CHART / "files/dashboard.json").read_text()
    assert len(cluster.names("-n", "warmroute", "podmonitors,prometheusrules")) == 3
