"""What a resource becomes, field by field."""

import pytest

from warmroute.spec.files import Resource
from warmroute.spec.validation import parse_spec
from warmroute_operator.manifests.children import children
from warmroute_operator.manifests.pod import PodDefaults

DEFAULTS = PodDefaults("http://etcd:2379", "frontend-image", "worker-image")


def render(uid="uid-1", **spec):
    resource = Resource("chat", "team", uid, parse_spec({"model": "org/model", **spec}))
    return {child["metadata"]["name"]: child for child in children(resource, DEFAULTS)}


def pod(deployment):
    return deployment["spec"]["template"]["spec"]


def container(deployment):
    return pod(deployment)["containers"][0]


def worker(**spec):
    return render(**spec)["chat-worker"]


def test_a_model_alone_gives_a_service_a_frontend_and_one_vllm_worker_on_a_gpu():
    made = render()

    assert {name: child["kind"] for name, child in made.items()} == {
        "chat": "Service", "chat-frontend": "Deployment", "chat-worker": "Deployment",
    }  # fmt: skip
    assert all(child["metadata"]["ownerReferences"][0]["uid"] == "uid-1" for child in made.values())
    assert made["chat"]["spec"]["ports"][0]["port"] == 8080
    assert made["chat"]["spec"]["selector"] == made["chat-frontend"]["spec"]["selector"]["matchLabels"]
    assert container(made["chat-frontend"])["args"] == [
        "run", "in=http", "out=dyn://uid-1.worker.generate", "--name=org/model", "--router=kv",
    ]  # fmt: skip
    engine = container(made["chat-worker"])
    assert engine["args"] == [
        "run",
        "in=dyn://uid-1.worker.generate",
        "out=vllm",
        "--model=org/model",
        "--name=org/model",
        "--",
    ]
    assert (engine["image"], engine["resources"]) == ("worker-image", {"limits": {"nvidia.com/gpu": 1}})
    assert made["chat-worker"]["spec"]["replicas"] == 1


def test_several_gpus_set_tensor_parallelism_and_keep_the_users_limits():
    deployment = worker(worker={"gpus": 4, "resources": {"limits": {"memory": "64Gi"}}})

    assert container(deployment)["args"][-1] == "--tensor-parallel-size=4"
    assert container(deployment)["resources"] == {"limits": {"nvidia.com/gpu": 4, "memory": "64Gi"}}
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod(deployment)["volumes"]


@pytest.mark.parametrize(("gpus", "strategy"), [(1, (0, 1)), (0, (1, 0))])
def test_a_gpu_worker_goes_before_its_replacement_comes(gpus, strategy):
    update = worker(worker={"gpus": gpus})["spec"]["strategy"]["rollingUpdate"]

    assert (update["maxSurge"], update["maxUnavailable"]) == strategy


def test_a_sim_worker_on_the_cpu_needs_neither_a_gpu_nor_vllms_image():
    deployment = worker(engine="sim", worker={"gpus": 0})

    assert (container(deployment)["image"], container(deployment)["resources"]) == ("frontend-image", {})
    assert "tolerations" not in pod(deployment)


def test_the_kubelet_expands_no_variable_in_the_users_text():
    arguments = container(worker(servedModelName="$(WARMROUTE_POOL_KEY)", engineArgs=["$$x"]))["args"]

    assert arguments[-3:] == ["--name=$$(WARMROUTE_POOL_KEY)", "--", "$$$$x"]


def test_scaling_and_worker_settings_restart_no_pod_needlessly():
    before, after = render(), render(replicas=5, router={"policy": "random"})

    assert pod(after["chat-worker"]) == pod(before["chat-worker"])
    assert render(engineArgs=["--x"])["chat-frontend"] == before["chat-frontend"]


def test_the_users_variables_replace_ours_whole():
    env = container(
        worker(worker={"env": [{"name": "WARMROUTE_ADVERTISE_HOST", "value": "h"}, {"name": "N", "value": 1}]})
    )["env"]

    assert [variable for variable in env if variable["name"] in ("WARMROUTE_ADVERTISE_HOST", "N")] == [
        {"name": "WARMROUTE_ADVERTISE_HOST", "value": "h"},
        {"name": "N", "value": "1"},
    ]


def test_a_pod_template_is_merged_by_name():
    claim = {"name": "home", "persistentVolumeClaim": {"claimName": "models"}}
    containers = [
        {"name": "sidecar", "image": "other"},
        {
            "name": "worker",
            "volumeMounts": [{"name": "home", "mountPath": "/models"}],
            "startupProbe": {"periodSeconds": 9},
        },
    ]
    template = {"metadata": {"labels": {"team": "a"}}, "spec": {"volumes": [claim], "containers": containers}}

    deployment = worker(worker={"podTemplate": template})

    assert [each["image"] for each in pod(deployment)["containers"]] == ["worker-image", "other"]
    assert [mount["mountPath"] for mount in container(deployment)["volumeMounts"]] == [
        "/home/warmroute",
        "/dev/shm",
        "/models",
    ]
    assert container(deployment)["startupProbe"]["periodSeconds"] == 9
    assert container(deployment)["startupProbe"]["httpGet"]["path"] == "/health"
    assert pod(deployment)["volumes"][0] == claim
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert labels.items() >= {"team": "a", **deployment["spec"]["selector"]["matchLabels"]}.items()
