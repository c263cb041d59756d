"""The chart's own pods: the operators and etcd."""

import pytest

from e2e.harness.api import total
from e2e.harness.host import CHART, wait_until
from e2e.harness.kubectl import llm_deployment
from e2e.pods import SIM, SYSTEM, steady_load

pytestmark = pytest.mark.heavy


def test_helm_test_passes(cluster):
    assert "Succeeded" in cluster.helm("test", "warmroute", "-n", SYSTEM)


def test_one_of_two_operators_acts_and_the_other_takes_over(own_cluster, namespace):
    cluster = own_cluster

    def holder():
        return cluster.get("-n", SYSTEM, "lease/warmroute-operator")["spec"].get("holderIdentity")

    def successor(pod):
        return wait_until(lambda: (name := holder()) != pod and name, f"a successor to {pod}", 90)

    def writers_for(name):
        before = len(cluster.operator_writes())
        cluster.apply(namespace, llm_deployment(name, **SIM, replicas=0, frontend={"replicas": 0}))
        wait_until(lambda: cluster.condition(namespace, name, "Ready"), f"the status of {name}", 90)
        writes = [write for write in cluster.operator_writes()[before:] if name in write["requestURI"]]
        return {write["user"]["extra"]["authentication.kubernetes.io/pod-name"][0] for write in writes}

    assert len(cluster.names("-n", SYSTEM, "pods", "-l", "app.kubernetes.io/component=operator")) == 2
    first = successor(None)
    assert writers_for("before") == {first}

    cluster.kubectl("delete", "pod", "-n", SYSTEM, first)
    second = successor(first)
    assert writers_for("after-a-deletion") == {second}

    cluster.freeze_pod(SYSTEM, second)
    third = successor(second)
    assert writers_for("after-a-freeze") == {third}
    cluster.kubectl("delete", "pod", "-n", SYSTEM, second, "--now")


def test_serving_and_scaling_go_on_while_etcd_is_replaced_grown_to_three_and_loses_one(own_cluster, namespace, serve):
    cluster = own_cluster
    for number in range(3):
        cluster.add_volume(f"etcd-{number}")
    url = serve("sim", **SIM, replicas=1)

    def scale_to(workers):
        cluster.kubectl("scale", "-n", namespace, "llmd/sim", f"--replicas={workers}")
        wait_until(lambda: total(url, "warmroute_workers") == workers, f"{workers} workers", 120)

    with steady_load(url):
        cluster.kubectl("delete", "pod", "-n", SYSTEM, "-l", "app.kubernetes.io/component=etcd")
        scale_to(2)
        cluster.helm("upgrade", "warmroute", CHART, "-n", SYSTEM, "--wait", "--set", "etcd.replicas=3")
        cluster.kubectl("delete", "pod", "-n", SYSTEM, "warmroute-etcd-0")
        scale_to(3)
        cluster.kubectl("rollout", "status", "-n", SYSTEM, "statefulset/warmroute-etcd", "--timeout=2m")
