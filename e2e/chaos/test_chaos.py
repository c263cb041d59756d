"""One round of faults. `pytest e2e/chaos -s --chaos-rounds=8` is the long run."""

from e2e.chaos import apis, faults
from e2e.chaos.load import Load
from e2e.chaos.records import broken_lines, exercised, tokens_of_team
from e2e.chaos.rig import WORKERS, PooledRig, Rig
from e2e.harness.host import wait_until

EXPECTED_INCIDENTS = {"worker_lost", "worker_frozen", "worker_left", "engine_stuck", "etcd_unreachable", "lease_lost"}
THROUGH_A_GATEWAY = {f"{route} through a gateway" for route in apis.GENERATING_ROUTES if route not in apis.GRPC_ROUTES}


def test_every_answer_is_the_undisturbed_one_and_everything_converges(request, tools, processes, tmp_path):
    seed, rounds = request.config.getoption("--chaos-seed"), request.config.getoption("--chaos-rounds")

    with Rig(tools, processes, tmp_path) as rig:
        with Load(rig, seed) as load, load.running():
            injected = faults.inject(rig, seed, faults.OF_A_PLAIN_FLEET, rounds=rounds)

        assert load.failures == []
        wait_until(lambda: not any(rig.load_counters().values()), lambda: f"zeros: {rig.load_counters()}", 5)
        wait_until(lambda: len(rig.etcd.keys()) == 2 * WORKERS, "the keys of the live workers, and no others")
        rig.wait_until_whole()
        log, incidents = rig.log(), rig.incidents()

    used = exercised(log)
    print(f"{injected.total()} faults. Answers: {dict(load.answered)}. {dict(used)}. Incidents: {dict(incidents)}")
    assert load.answered.total() > 100 * rounds
    assert set(load.answered) == set(apis.GENERATING_ROUTES)
    assert set(used) >= THROUGH_A_GATEWAY
    assert used["streams moved"] > 3 * rounds
    assert set(incidents) >= EXPECTED_INCIDENTS
    at_frontends, at_gateways = tokens_of_team(log)
    assert at_frontends == at_gateways > 1000
    assert broken_lines(log) == []


def test_the_same_holds_with_a_prefill_pool_tiers_adapters_and_an_embedder(request, tools, processes, tmp_path):
    seed, rounds = request.config.getoption("--chaos-seed"), request.config.getoption("--chaos-rounds")

    with PooledRig(tools, processes, tmp_path) as rig:
        with Load(rig, seed) as load, load.running():
            injected = faults.inject(rig, seed, faults.OF_A_POOLED_FLEET, rounds=rounds)

        assert load.failures == []
        wait_until(lambda: not any(rig.load_counters().values()), lambda: f"zeros: {rig.load_counters()}", 5)
        log, handoffs = rig.log(), rig.handoffs()

    used = exercised(log)
    print(f"{injected.total()} faults. Answers: {dict(load.answered)}. {dict(used)}. {handoffs:.0f} hand-offs")
    assert load.answered.total() > 50 * rounds
    assert set(load.answered) == {*apis.GENERATING_ROUTES, *apis.POOLING_ROUTES}
    assert set(used) >= {"streams moved", "on an adapter", "from host memory", "from the volume", *THROUGH_A_GATEWAY}
    assert handoffs > rounds
    assert broken_lines(log) == []
