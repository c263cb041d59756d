"""Which names a frontend serves, as workers come and go."""

import asyncio

import pytest

from runtime_tests.support.stack import Puppet, Stack, until


@pytest.mark.parametrize(("has_one_model", "listed"), [(True, ["m"]), (False, ["m", "old"])])
async def test_a_resources_earlier_model_goes_with_its_last_worker(has_one_model, listed):
    async with Stack(has_one_model=has_one_model, cold_start_wait_s=2) as stack:
        stack.frontend.own_model = "m"
        worker = await stack.add_worker(Puppet(), name="old")
        await stack.kill(worker)
        waiting = asyncio.create_task(stack.complete(model="old"))
        await until(waiting.done)

        assert waiting.result().status_code == (404 if has_one_model else 503)
        assert [each["id"] for each in (await stack.client.get("/v1/models")).json()["data"]] == listed
        assert stack.frontend.demand_report().queued == 0


@pytest.mark.parametrize(("registration_s", "status"), [(60, 503), (0, 404)])
async def test_a_new_frontend_gives_workers_time_to_register_again(registration_s, status):
    async with Stack(registration_s=registration_s) as stack:
        await stack.add_worker(Puppet())

        refusal = await stack.complete(model="other")

    assert refusal.status_code == status
    assert "there is no model 'other': use m" in refusal.json()["error"]["message"]


async def test_an_unknown_name_is_worth_a_retry_until_the_workers_have_been_listed(stack):
    stack.frontend.has_listing = False
    assert (await stack.complete(model="other")).status_code == 503

    stack.list({})
    await until(lambda: stack.frontend.has_listing)

    assert (await stack.complete(model="other")).status_code == 404
