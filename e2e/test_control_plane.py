"""The chart, the CRD and the operator, with the chart's own permissions, against a real API server."""

import json
import secrets
import signal
import sys

import pytest
import yaml

from e2e.harness.control_plane import ControlPlane
from e2e.harness.host import ROOT, run, wait_until
from e2e.harness.kubectl import llm_deployment
from warmroute import __version__

CHART = ROOT / "charts/warmroute"


@pytest.fixture(scope="module")
def cluster(tools, module_processes, tmp_path_factory):
    cluster = ControlPlane(tools, module_processes, tmp_path_factory.mktemp("control-plane"))
    cluster.helm("install", "warmroute", CHART, "-n", "warmroute", "--create-namespace")
    cluster.kubectl("wait", "--for=condition=Established", "crd/llmdeployments.warmroute.dev")
    cluster.start_controllers()
    return cluster


@pytest.fixture(scope="module")
def start_operator(cluster, module_processes):
    token = cluster.kubectl("create", "token", "warmroute-operator", "-n", "warmroute").strip()
    kubeconfig = cluster.kubeconfig_for("operator", token)
    return lambda *flags: module_processes.warmroute("operator", *flags, env={"KUBECONFIG": kubeconfig})


@pytest.fixture
def namespace(cluster):
    name = f"test-{secrets.token_hex(3)}"
    cluster.kubectl("create", "namespace", name)
    cluster.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    return name


@pytest.fixture
def operator(start_operator, namespace):
    process = start_operator(f"--namespace={namespace}")
    yield process
    assert process.end(signal.SIGTERM) == 0, process.stderr
    assert "Traceback" not in process.stderr


def worker_deployment(cluster, namespace):
    found = cluster.kubectl("get", "-n", namespace, "deployment/chat-worker", "-o", "json", "--ignore-not-found")
    return json.loads(found) if found else {"spec": {}}


def test_a_resource_gets_its_children_a_status_and_a_scale_and_takes_them_when_it_goes(cluster, namespace, operator):
    cluster.kubectl("apply", "-n", namespace, "-f", ROOT / "examples/chat.yaml")

    # Pods exist only if they pass the namespace's restricted security level.
    wait_until(lambda: len(cluster.names("-n", namespace, "pods")) == 3, lambda: f"pods:\n{operator.stderr}")
    uid = cluster.get("-n", namespace, "llmd/chat")["metadata"]["uid"]
    children = [
        "deployment.apps/chat-frontend",
        "deployment.apps/chat-worker",
        "service/chat",
        f"secret/chat-key-{uid[:8]}",
    ]
    assert cluster.names("-n", namespace, "deployments,services,secrets") == children

    for pod in cluster.names("-n", namespace, "pods"):
        # In place of a kubelet.
        ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
        cluster.kubectl("patch", "-n", namespace, pod, "--subresource=status", "--type=merge", "-p", json.dumps(ready))
    cluster.kubectl("wait", "-n", namespace, "--for=condition=Ready", "llmd/chat", "--timeout=30s")
    row = cluster.kubectl("get", "-n", namespace, "llmd", "--no-headers").split()
    assert row[:6] == ["chat", "Qwen/Qwen3-8B", "True", "2", "2", f"http://chat.{namespace}.svc:8080"]

    cluster.kubectl("scale", "-n", namespace, "llmd/chat", "--replicas=4")
    selector = cluster.get("-n", namespace, "llmd/chat", "--subresource=scale")["status"]["selector"]
    wait_until(lambda: len(cluster.names("-n", namespace, "pods", "-l", selector)) == 4, "four workers")

    cluster.kubectl("delete", "-n", namespace, "llmd/chat")
    wait_until(lambda: not cluster.names("-n", namespace, "deployments,services,secrets,pods"), "the children to go")


def test_drift_is_repaired_and_the_key_is_kept(cluster, namespace, operator):
    cluster.apply(namespace, llm_deployment("chat", model="m"))
    wait_until(lambda: worker_deployment(cluster, namespace)["spec"], "the workers")
    key = cluster.get("-n", namespace, "secrets")["items"][0]["data"]

    cluster.kubectl("scale", "-n", namespace, "deployment/chat-worker", "--replicas=7")
    cluster.kubectl("delete", "-n", namespace, "service/chat")

    wait_until(lambda: cluster.names("-n", namespace, "services"), "the Service")
    wait_until(lambda: worker_deployment(cluster, namespace)["spec"]["replicas"] == 1, "the replicas")
    assert [secret["data"] for secret in cluster.get("-n", namespace, "secrets")["items"]] == [key]


def test_someone_elses_service_is_left_alone_until_it_goes(cluster, namespace, operator):
    cluster.kubectl("create", "-n", namespace, "service", "clusterip", "chat", "--tcp=5432")
    cluster.apply(namespace, llm_deployment("chat", model="m"))

    wait_until(lambda: cluster.condition(namespace, "chat", "Degraded").get("reason") == "NameTaken", "NameTaken")
    assert cluster.get("-n", namespace, "service/chat")["spec"]["ports"][0]["port"] == 5432

    cluster.kubectl("delete", "-n", namespace, "service/chat")
    wait_until(lambda: worker_deployment(cluster, namespace)["spec"], "the workers")


def test_a_pod_template_that_kubernetes_refuses_is_reported_until_it_is_corrected(cluster, namespace, operator):
    cluster.apply(namespace, llm_deployment("chat", model="m", worker={"podTemplate": {"spec": {"nodeSelecter": {}}}}))

    wait_until(
        lambda: "nodeSelecter" in cluster.condition(namespace, "chat", "Degraded").get("message", ""), "the cause"
    )

    cluster.apply(namespace, llm_deployment("chat", model="m", engineArgs=["--gpu-memory-utilization", 0.9]))
    wait_until(lambda: cluster.condition(namespace, "chat", "Degraded")["status"] == "False", "recovery")
    arguments = worker_deployment(cluster, namespace)["spec"]["template"]["spec"]["containers"][0]["args"]
    assert arguments[-2:] == ["--gpu-memory-utilization", "0.9"]


@pytest.mark.parametrize(
    ("name", "spec", "words"),
    [
        ("chat", {}, "spec.model: Required"),
        ("chat", {"model": "m", "replica": 2}, 'unknown field "spec.replica"'),
        ("chat", {"model": "m", "replicas": -1}, "greater than or equal to 0"),
        ("chat", {"model": "m", "engine": "tgi"}, "auto|vllm"),
        ("c" * 55, {"model": "m"}, "at most 54"),
        ("qwen2.5", {"model": "m"}, "letters, digits and '-'"),
    ],
)
def test_the_api_server_refuses_a_bad_resource(cluster, name, spec, words):
    refusal = cluster.apply("default", llm_deployment(name, **spec), check=False)

    assert refusal.returncode != 0
    assert words in refusal.stderr


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_api_server_accepts_each_example_and_what_render_makes_of_it(cluster, example):
    rendered = run(sys.executable, "-m", "warmroute", "render", example)

    accepted = cluster.kubectl("apply", "--dry-run=server", "-o", "name", "-f", example, "-f", "-", input=rendered)

    kinds = ["llmdeployment.warmroute.dev", "service", "deployment.apps", "deployment.apps"]
    assert [name.partition("/")[0] for name in accepted.split()] == kinds


def rendered_chart(cluster, *values):
    documents = yaml.safe_load_all(cluster.helm("template", "ml", CHART, "-n", "infra", *values))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents if document}


def test_the_chart_runs_an_etcd_unless_it_is_given_one(cluster):
    def operator_container(chart):
        return chart["Deployment", "warmroute-ml-operator"]["spec"]["template"]["spec"]["containers"][0]

    own = rendered_chart(cluster)
    values = "etcd.endpoints={http://a:2379,http://b:2379},image.registry=example.org/ml,image.tag=20260102"
    given = rendered_chart(cluster, "--set", values)

    assert set(own) - set(given) == {("Service", "warmroute-ml-etcd"), ("Deployment", "warmroute-ml-etcd")}
    assert "--etcd=http://warmroute-ml-etcd.infra.svc:2379" in operator_container(own)["args"]
    assert operator_container(own)["image"] == f"localhost/warmroute-operator:{__version__}"
    assert "--etcd=http://a:2379,http://b:2379" in operator_container(given)["args"]
    assert "--worker-image=example.org/ml/warmroute-worker:20260102" in operator_container(given)["args"]


def test_the_chart_names_a_misspelt_value(cluster):
    assert "endpoint" in cluster.helm("template", CHART, "--set", "etcd.endpoint=x", check=False).stderr


def test_resources_survive_an_uninstall_and_the_chart_installs_again(cluster, namespace):
    """Last in the file, since it replaces the operator's service account."""
    cluster.apply(namespace, llm_deployment("chat", model="m"))

    cluster.helm("uninstall", "warmroute", "-n", "warmroute")
    cluster.helm("install", "warmroute", CHART, "-n", "warmroute")

    assert cluster.names("-n", namespace, "llmd") == ["llmdeployment.warmroute.dev/chat"]
