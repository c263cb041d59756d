"""The scaling policy, on made-up reports and against a fleet in virtual time."""

import pytest

from benchmarks.scaled_fleet import Request, ScaledFleet, built_in
from warmroute.engines.sim.scheduler import Hardware
from warmroute.protocol.frames import Rates
from warmroute.protocol.reports import FrontendDemand, WorkerDemand
from warmroute.spec.pools import Autoscaling
from warmroute_operator.llmdeployment.scaling import Scaler, deletion_cost


def settings(**fields):
    return Autoscaling.model_validate({"minReplicas": 0, "maxReplicas": 50, **fields})


def report(workers=0, *, queued=0, running=0, waiting=0, fullness=0.0):
    return FrontendDemand(
        queued, 0, 0, [WorkerDemand(str(n), "", running, waiting, fullness, 0) for n in range(workers)]
    )


def after(seconds, scaler, *reports, start=0):
    for second in range(start + 1, start + seconds + 1):
        scaler.decide(second, dict(enumerate(reports)))
    return scaler.replicas


def steady_load(workers, seconds):
    """A worker has 4 slots, and a request holds one for a second: a step of waiting and four of running."""
    return [Request(n / (4 * workers), 1, 4) for n in range(int(4 * workers * seconds))]


def fleet(policy, workers, start_s):
    return ScaledFleet(policy, workers=workers, start_s=start_s, hardware=Hardware(Rates(0.2, 0, 0), max_running=4))


def test_the_first_request_wakes_a_worker_at_once_and_the_decision_has_its_numbers():
    scaler = Scaler(settings(), 0, 0)
    assert after(10, scaler, report()) == 0

    decision = scaler.decide(11, {0: report(queued=1)})

    assert (decision.after, decision.message) == (
        1,
        "0 to 1 workers: 1 queued, 0 running on 0 ready, 0.0 arriving a second",
    )


@pytest.mark.parametrize("workers_at_first", [0, 1])
def test_load_for_four_workers_that_take_five_minutes_to_start_keeps_the_target_near_four(workers_at_first):
    outcome = fleet(built_in(settings(), workers_at_first), workers_at_first, 300).run(steady_load(4, 900))

    settled = {target for time, target in outcome.targets if 450 < time < 900}
    assert settled <= {4, 5}
    assert max(target for _, target in outcome.targets) <= 5


@pytest.mark.parametrize(("clients", "arrivals_per_s", "target"), [(48, 8, 4), (1032, 32, 5)])
def test_a_queue_that_holds_steady_is_sized_by_its_clients_unless_it_is_refusing_more(clients, arrivals_per_s, target):
    scaler = Scaler(settings(), 1, 0)
    worker = WorkerDemand("only", "", 8, 0, 1, 0)

    for second in range(1, 301):
        scaler.decide(second, {0: FrontendDemand(clients - 8, arrivals_per_s * second, 8 * second, [worker])})

    assert scaler.replicas == target


@pytest.mark.parametrize(("start_s", "target"), [(0, 5), (90, 5), (300, 6), (600, 7), (20_000, 7)])
def test_a_slow_start_gets_the_workers_that_clear_what_piles_up_meanwhile(start_s, target):
    scaler = Scaler(settings(), 1, 0)
    scaler.configure(settings(), start_s=start_s)
    worker = WorkerDemand("only", "", 8, 0, 1, 0)

    for second in range(1, 121):
        scaler.decide(second, {0: FrontendDemand(23 * second, 31 * second, 8 * second, [worker])})

    assert scaler.replicas == target


def test_a_surge_gets_two_workers_more_than_the_average_of_arrivals_asks_for():
    scaler = Scaler(settings(), 1, 0)
    worker = WorkerDemand("only", "", 8, 0, 1, 0)

    for second in range(6):
        scaler.decide(second, {0: FrontendDemand(56 * second, 64 * second, 8 * second, [worker])})

    # Five seconds of 64 a second average 10 over 30 s, which two workers can do.
    assert scaler.replicas == 4


def test_a_fleet_follows_its_load_down_and_then_to_zero():
    policy = built_in(settings(scaleDownDelaySeconds=60, scaleToZeroDelaySeconds=500), 8)

    targets = dict(fleet(policy, 8, 10).run(steady_load(2, 400), until_s=1000).targets)

    assert [targets[time] for time in (59, 399, 850, 950)] == [8, 2, 1, 0]


def test_every_worker_full_and_an_empty_queue_is_no_reason_to_shrink():
    assert after(2000, Scaler(settings(), 4, 0), report(4, running=8, fullness=1)) == 4


def test_a_worker_with_one_long_stream_is_not_scaled_to_zero():
    assert after(2000, Scaler(settings(), 1, 0), report(1, running=1, fullness=0.004)) == 1


@pytest.mark.parametrize("reports", [(), (None,), (report(4), None)])
def test_missing_data_never_shrinks_the_fleet_and_the_delay_starts_again_after_it(reports):
    scaler = Scaler(settings(), 4, 0)

    assert after(2000, scaler, *reports) == 4
    assert after(299, scaler, report(4), start=2000) == 4
    assert after(2, scaler, report(4), start=2299) == 1


def test_one_frontends_queue_still_scales_up_while_another_is_silent():
    assert after(1, Scaler(settings(), 0, 0), report(queued=1), None) == 1


def test_queues_are_summed_over_frontends_and_engines_and_a_worker_is_counted_once():
    at_target = report(2, queued=2, waiting=2, running=4, fullness=1)
    over_target = report(2, queued=3, waiting=2, running=4, fullness=1)

    assert after(60, Scaler(settings(), 2, 0), at_target, at_target) == 2
    assert after(1, Scaler(settings(), 2, 0), at_target, over_target) == 3


def test_workers_that_are_loading_are_not_asked_for_again():
    assert after(600, Scaler(settings(), 1, 0), report(1, queued=500, running=4, fullness=1)) == 2


def test_a_few_prompts_in_prefill_are_no_backlog_unless_they_stay():
    scaler, prefilling = Scaler(settings(), 1, 0), report(1, waiting=20, fullness=0.1)

    assert after(4, scaler, prefilling) == 1
    assert after(4, scaler, prefilling, start=4) == 2
    assert after(2000, scaler, report(2, waiting=4, running=4, fullness=0.1), start=8) == 2


def test_a_batch_of_slow_requests_that_all_come_at_once_gets_more_workers():
    batch = [Request(0, 1, 300)] * 400

    outcome = fleet(built_in(settings(), 1), 1, 30).run(batch)

    # One worker would take 6,000 s.
    assert max(outcome.queue_times_s) < 1000


def test_a_fleet_that_is_behind_does_not_shrink():
    assert after(2000, Scaler(settings(), 8, 0), report(1, queued=50, running=4, fullness=1)) == 8


@pytest.mark.parametrize(("is_degraded", "target"), [(False, 1), (True, 0)])
def test_a_slow_first_load_outlasts_the_request_that_woke_it_and_a_failing_one_does_not(is_degraded, target):
    scaler = Scaler(settings(), 0, 0)
    scaler.configure(scaler.settings, is_degraded=is_degraded)

    assert after(1, scaler, report(queued=1)) == 1
    assert after(5000, scaler, report(), start=1) == target


def test_the_limits_hold_and_new_ones_apply_at_once():
    scaler = Scaler(settings(minReplicas=2, maxReplicas=3), 2, 0)
    assert after(10, scaler, report(2, queued=500, running=4)) == 3
    assert after(2000, scaler, report(3), start=10) == 2

    assert scaler.configure(settings(maxReplicas=1)).message == "2 to 1 workers: the limits have changed"


def test_the_worker_with_the_fewest_streams_and_then_the_smallest_cache_goes_first():
    loads = [(0, 16), (0, 10**9), (1, 0), (10**6, 10**9)]

    costs = [deletion_cost(WorkerDemand("", "", running, 0, 0, cached)) for running, cached in loads]

    assert costs == sorted(set(costs))
    assert costs[-1] < 2**31
