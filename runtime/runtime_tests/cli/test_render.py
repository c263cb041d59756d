"""`warmroute render` as the gate of a CI job."""

import io
import json
import re
from pathlib import Path

import pytest
import yaml

from runtime_tests.support.gateways import alias, team
from runtime_tests.support.manual import ROOT
from warmroute.cli import render as command
from warmroute.cli.arguments import parse_arguments
from warmroute.spec.validation import SpecError

VALUES = f"--values={ROOT / 'examples/platform/values.yaml'}"


def resource(name="chat", **spec):
    head = {"apiVersion": "warmroute.dev/v1alpha1", "kind": "LLMDeployment"}
    return head | {"metadata": {"name": name}, "spec": {"model": "org/model"} | spec}


def template(**pod):
    return {"worker": {"podTemplate": {"spec": pod}}}


@pytest.fixture
def render(tmp_path, capsys):
    def render(*documents, flags=()):
        """Returns whether it passed, the manifests by name and kind, and what it said."""
        (file := tmp_path / "all.yaml").write_text(yaml.safe_dump_all(documents))
        has_passed = True
        try:
            command.main(parse_arguments(["render", str(file), *flags]))
        except SystemExit:
            has_passed = False
        out, err = capsys.readouterr()
        return has_passed, {(each["metadata"]["name"], each["kind"]): each for each in yaml.safe_load_all(out)}, err

    return render


def worker_pod(manifests):
    return manifests["chat-worker", "Deployment"]["spec"]["template"]["spec"]


def test_it_finds_the_resources_among_other_documents_empty_ones_and_lists(render):
    listing = {"apiVersion": "v1", "kind": "List", "items": [resource("listed")]}

    has_passed, manifests, said = render({"kind": "Secret"}, None, resource("a"), listing, resource("b"))

    assert (has_passed, {name for name, kind in manifests if kind == "Service"}, said) == (
        True,
        {"a", "b", "listed"},
        "",
    )


def test_it_reads_standard_input(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(resource()).encode())))

    command.main(parse_arguments(["render", "-"]))

    assert "name: chat-worker" in capsys.readouterr().out


def test_it_names_every_wrong_resource_and_prints_no_manifest(render):
    wrong = [resource("a", replica=2), resource("b") | {"kind": "LlmDeployment"}, resource("c"), resource("c")]

    has_passed, manifests, said = render(*wrong)

    assert (has_passed, manifests) == (False, {})
    assert [line.split(": ")[2] for line in said.splitlines()] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (template(nodeSelecter={}), "podTemplate.spec.nodeSelecter is not a field: did you mean nodeSelector?"),
        ({"worker": {"podTemplate": {"nodeSelector": {}}}}, "does it belong under spec?"),
        (template(tolerations={"key": "a"}), "tolerations is not a list"),
        (template(nodeSelector={"gpu": True}), "nodeSelector.gpu is True: it should be text"),
        (template(containers=[{"name": "worker", "volumeMount": []}]), "did you mean volumeMounts?"),
        (template(containers=[{"name": "vllm", "env": []}]), "'vllm', which is not ours: name it worker"),
        ({"frontend": {"resources": {"limit": {}}}}, "did you mean limits?"),
        ({"commonLabels": {"app.kubernetes.io/component": "x"}}, "belongs to the operator"),
        ({"worker": {"resources": {"limits": {"memory": "64GB"}}}}, "has '64GB' of memory: give a quantity"),
        ({"worker": {"resources": {"limits": {"memroy": "64Gi"}}}}, "has 'memroy' under limits"),
        ({"worker": {"resources": {"limits": {"cpu": "500m"}, "requests": {"cpu": 1}}}}, "more cpu than its limit"),
        (template(tolerations=[{"operator": "Exist"}]), "use Exists or Equal"),
        (template(initContainers=[{"name": "fetch"}]), "fetch has no image"),
        (template(containers=[{"image": "busybox"}]), "containers[0] has no name"),
        (template(containers=[{"name": "worker", "volumeMounts": [{"name": "a", "mountPath": "/a"}]}]), "mounts a,"),
        ({"worker": {"podTemplate": {"metadata": {"labels": {"app.kubernetes.io/component": "x"}}}}}, "its selector"),
        ({"commonLabels": {"team": "a b"}}, "at most 63 letters"),
        ({"rollout": {"maxSurge": 0, "maxUnavailable": "0%"}}, "no worker could be replaced"),
    ],
)
def test_what_kubernetes_would_refuse_is_an_error(render, spec, words):
    has_passed, _, said = render(resource(**spec))

    assert (has_passed, words in said) == (False, True), said


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"model": "s3://bucket/model"}, "cannot load a model from a s3:// address"),
        ({"model": "/models/llama"}, "no volume brings the folder /models/llama"),
        ({"adapters": [{"name": "a", "model": "./a"}]}, "no volume brings the folder ./a"),
        ({"model": "/data/llama", "modelVolume": {"claimName": "m"}}, "no volume brings the folder /data/llama"),
        ({"engine": "pytok:e.py", "engineArgs": ["--size 3"]}, "--size and its value in one string"),
        (template(containers=[{"name": "vllm", "image": "vllm/vllm-openai"}]), "is a sidecar"),
        ({"replicas": 3, "autoscaling": {"maxReplicas": 4}}, "replicas has no effect"),
        ({"autoscaling": {"maxReplicas": 4, "scaleToZeroDelaySeconds": 5}}, "unless minReplicas is 0"),
        ({"frontend": {"loadBalancerClass": "x"}}, "unless serviceType is LoadBalancer"),
        ({"worker": {"profile": "h100"}}, "give the chart's values in --values"),
    ],
)
def test_what_is_valid_but_cannot_work_is_a_warning_unless_it_is_strict(render, spec, words):
    has_passed, manifests, said = render(resource(**spec))

    assert (has_passed, bool(manifests), words in said) == (True, True, True), said
    assert not render(resource(**spec), flags=["--strict"])[0]


@pytest.mark.parametrize(
    "example",
    sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/models/*.yaml")]),
    ids=lambda path: Path(path).name,
)
def test_no_example_gets_a_warning(render, example):
    assert render(*yaml.safe_load_all(example.read_text()), flags=["--strict"])[::2] == (True, "")


def test_a_hub_address_is_a_hub_id_and_a_flag_with_its_value_is_two_words(render):
    _, manifests, _ = render(resource(model="hf://org/model", engineArgs=["--max-model-len 8192"]))

    arguments = worker_pod(manifests)["containers"][0]["args"]
    assert arguments[3:] == ["--model=org/model", "--name=org/model", "--", "--max-model-len", "8192"]


def test_the_platforms_defaults_and_a_profile_lie_beneath_the_resources_own_settings(render):
    own = {"profile": "h100", "gpus": 2, "resources": {"limits": {"memory": "32Gi"}}}
    own |= {
        "env": [{"name": "SSL_CERT_FILE", "value": "/mine"}],
        "podTemplate": {"spec": {"tolerations": [{"key": "a"}]}},
    }

    _, manifests, _ = render(resource(worker=own), flags=[VALUES])

    pod, frontend = worker_pod(manifests), manifests["chat-frontend", "Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {each["name"]: each.get("value") for each in container["env"]}
    assert pod["imagePullSecrets"] == frontend["imagePullSecrets"] == [{"name": "registry"}]
    assert (list(pod["nodeSelector"]), "nodeSelector" in frontend) == (["nvidia.com/gpu.product"], False)
    assert [each["key"] for each in pod["tolerations"]] == ["nvidia.com/gpu", "dedicated", "a"]
    assert (env["HF_ENDPOINT"], env["SSL_CERT_FILE"]) == ("https://hub.example.com", "/mine")
    assert env["REQUESTS_CA_BUNDLE"].rpartition("/")[0] in [each["mountPath"] for each in container["volumeMounts"]]
    assert container["resources"]["requests"] == {"cpu": 8, "ephemeral-storage": "10Gi"}


def test_a_profile_names_its_gpus_resource_and_an_unknown_one_is_refused(render):
    stored = {"profile": "h100-slice", "gpuResource": "nvidia.com/gpu"}

    _, manifests, _ = render(resource(worker=stored), flags=[VALUES])
    has_passed, _, said = render(resource(worker={"profile": "h200"}), flags=[VALUES])

    assert worker_pod(manifests)["containers"][0]["resources"]["limits"] == {"nvidia.com/mig-3g.40gb": 1}
    assert (has_passed, "use h100 or h100-slice" in said) == (False, True)


@pytest.mark.parametrize("flags", [[], [VALUES]])
def test_no_default_request_passes_a_limit_in_the_pod_template_and_an_unnamed_port_joins_ours(render, flags):
    own = {"name": "worker", "resources": {"limits": {"memory": "12Gi"}}, "ports": [{"containerPort": 9000}]}
    worker = template(containers=[own])["worker"] | {"gpus": 4, "profile": "h100"}

    has_passed, manifests, _ = render(resource(worker=worker), flags=flags)

    (container,) = worker_pod(manifests)["containers"]
    assert (has_passed, "memory" in container["resources"]["requests"]) == (True, False)
    assert [port.get("name") for port in container["ports"]] == ["http", "admin", "worker", None]


def test_the_platforms_pod_template_lies_beneath_the_resource_too_and_its_mistakes_are_its_own(render, tmp_path):
    def flags(**pod):
        values = {"warmroute": {"defaults": template(**pod), "gpuProfiles": {"removed": None}}}
        (file := tmp_path / "values.json").write_text(json.dumps(values))
        return [f"--values={file}"]

    theirs = {"name": "worker", "env": [{"name": name, "value": "platform"} for name in "AB"]}

    _, manifests, _ = render(
        resource(worker={"env": [{"name": "B", "value": "own"}]}), flags=flags(containers=[theirs])
    )

    assert [each["value"] for each in worker_pod(manifests)["containers"][0]["env"][-2:]] == ["platform", "own"]
    with pytest.raises(SpecError, match="make every resource wrong"):
        render(resource(), flags=flags(tolerations={"key": "a"}))


def test_a_repeated_key_in_a_document_of_another_kind_is_not_our_concern(tmp_path, capsys):
    (file := tmp_path / "all.yaml").write_text(f"kind: Service\na: 1\na: 2\n---\n{yaml.safe_dump(resource())}")

    command.main(parse_arguments(["render", str(file)]))

    assert "name: chat-worker" in capsys.readouterr().out


def gateway(name="llm", **spec):
    return resource(name) | {"kind": "LLMGateway", "spec": spec}


def test_a_gateway_is_told_of_the_deployments_beside_it_and_gets_the_platforms_defaults(render):
    teams = [team("x", limits={"tokensPerMinute": 9})]
    closed = resource(frontend={"gatewayOnly": True})
    elsewhere = resource("other") | {"metadata": {"name": "other", "namespace": "elsewhere"}}

    has_passed, manifests, said = render(gateway(teams=teams), closed, elsewhere, flags=[VALUES, "--strict"])

    assert (has_passed, said) == (True, "")
    config = json.loads(manifests["llm-gateway", "ConfigMap"]["data"]["config.json"])
    assert (config["deployments"], config["teams"][0]["tokens_per_minute"]) == ({"chat": ["chat.default.svc", 8080]}, 9)
    ours, frontends = (
        manifests[name, "Deployment"]["spec"]["template"]["spec"] for name in ("llm-gateway", "chat-frontend")
    )
    assert ours["imagePullSecrets"] == frontends["imagePullSecrets"] != []
    (container,) = ours["containers"]
    assert {"name": "ca-bundle", "mountPath": "/etc/warmroute/ca", "readOnly": True} in container["volumeMounts"]
    assert "--gateway-only" in frontends["containers"][0]["args"]


def test_only_a_new_secret_changes_a_gateways_pods(render):
    def template(**spec):
        return render(gateway(**spec), resource())[1]["llm-gateway", "Deployment"]["spec"]["template"]

    changed = team("z", apiKeySecret={"name": "x", "key": "other"}, weight=3, limits={"concurrentRequests": 1})

    assert template(teams=[team("x")]) == template(teams=[team("x"), changed], models=[alias("a", chat=1)], replicas=5)
    assert template(teams=[team("x")]) != template(teams=[team("x"), team("z")])


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"team": []}, "error: .*spec.team is not a field: did you mean teams"),
        (
            {"teams": [team("x", limits={"rpm": 1})]},
            r"error: .*teams\[0\].limits.rpm is not a field: .*requestsPerMinute",
        ),
        ({"teams": [team("x"), team("x")]}, "error: .*teams has 'x' twice"),
        ({"teams": [team("x", weight=0)]}, "error: .*weight is 0"),
        ({"teams": [team("x", apiKeySecret={"name": "x", "key": "../key"})]}, "error: .*names an entry of the Secret"),
        ({"models": [alias("a", chat=0)]}, "error: .*every target has weight 0"),
        ({"models": [alias("a")]}, "error: .*targets: it should have at least 1 item"),
        ({"models": [alias("a", **{"org/model": 1})]}, "error: .*metadata.name, not its model"),
        ({"env": [{"name": "WARMROUTE_API_KEYS", "value": "k"}]}, "error: .*would not ask for that key"),
        ({"podTemplate": {"spec": {"nodeSelectr": {}}}}, "error: .*spec.podTemplate.spec.nodeSelectr"),
        ({"models": [alias("a", "absent", chat=1)]}, "warning: .*names the LLMDeployment absent.*use chat"),
        ({"teams": [team("x", models=["chat"])]}, "warning: .*may use chat, which is neither"),
        ({"teams": [team("x")]}, "warning: .*can call chat directly"),
        ({"teams": [team("x", cacheGroup="g")]}, "warning: .*only the team x has the cacheGroup g"),
        ({"serviceType": "LoadBalancer"}, "warning: .*lets anyone who reaches it"),
        ({"httpRoute": {"parentRefs": [{"name": "public"}]}}, "warning: .*HTTPRoute lets anyone"),
    ],
)
def test_a_mistake_in_a_gateway_is_named(render, spec, words):
    has_passed, _, said = render(gateway(**spec), resource(), flags=["--strict"])

    assert (has_passed, bool(re.search(words, said))) == (False, True), said


def test_two_resources_with_one_name_or_one_served_name_are_pointed_out(render):
    assert "an LLMDeployment has this name, and so this Service" in render(resource(), gateway("chat"))[2]
    assert "org/model leads to chat, and not to next" in render(resource(), resource("next"), gateway())[2]
    assert "despite gatewayOnly" in render(resource(frontend={"gatewayOnly": True}), gateway())[2]
    assert render(resource(), resource("next"), gateway(models=[alias("org/model", chat=9, next=1)]))[2] == ""
