import asyncio

from warmroute_operator.work_queue import WorkQueue


async def test_events_during_a_reconcile_cause_exactly_one_more():
    calls = []

    async def work(namespace, name):
        calls.append(name)
        if calls == ["a"]:
            for _ in range(5):
                queue.request(namespace, "a")
        await asyncio.sleep(0)
        return False

    async with asyncio.TaskGroup() as tasks:
        queue = WorkQueue(tasks, work)
        for name in "aab":
            queue.request("team", name)

    assert calls == ["a", "b", "a"]


async def test_a_failed_reconcile_runs_again(monkeypatch):
    monkeypatch.setattr("warmroute_operator.work_queue._MAX_RETRY_DELAY_S", 0)
    outcomes = [ConnectionError(), True, False, False]

    async def work(namespace, name):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    async with asyncio.TaskGroup() as tasks:
        WorkQueue(tasks, work).request("team", "a")

    assert outcomes == [False]
