"""What long runs of the fuzz tests have found, which the short ones would miss."""

import sys

import pytest

from runtime_tests.fuzz.test_wires import answer_in, response_with
from runtime_tests.support.fuzzing import arriving
from runtime_tests.support.stack import sim
from warmroute.bench.live.events import error_message, read_answer
from warmroute.bench.live.target import NoAnswerError
from warmroute.engines.server.client import _problem
from warmroute.gateway.bodies import lenient_outline, quick_outline
from warmroute.protocol.errors import RequestError

TOO_DEEP = b'{"a": ' + b"[" * 3000
NOT_UTF8 = b'{"error": {"message": "\xff"}}'
# Somewhere in this range a value is just shallow enough to be parsed, and too deep for the next step.
NEARLY_TOO_DEEP = ["[" * depth + "1" + "]" * depth for depth in range(sys.getrecursionlimit())[-150:]]


@pytest.mark.parametrize("part", [{"": ""}, {"": "", "type": ""}])
async def test_a_content_part_whose_first_key_is_empty_is_refused(stack, part):
    await stack.add_worker(sim())

    response = await stack.chat([part])

    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages")


@pytest.mark.parametrize(
    "event",
    [TOO_DEEP, *(b'{"usage": {"completion_tokens": %d}}' % count for count in (-1, 10**400))],
    ids=["too deep", "a negative count", "a huge count"],
)
async def test_an_event_that_cannot_be_measured_fails_only_its_request(event):
    with pytest.raises(NoAnswerError, match="an event is not a completion chunk"):
        await read_answer(arriving([b"data: %b\n\n" % event]), 1)


@pytest.mark.parametrize("body", [TOO_DEEP, NOT_UTF8], ids=["too deep", "not UTF-8"])
def test_an_error_that_cannot_be_parsed_is_still_an_error(body):
    assert (error_message(body)[:2], _problem(body).message) == ('{"', "")


def test_an_error_that_is_nearly_too_deep_has_a_message():
    assert {error_message(value.encode()) for value in NEARLY_TOO_DEEP} == {"[" * 300}


@pytest.mark.parametrize(
    "receipt",
    [TOO_DEEP, b'{"error": "\xff"}', b'{"prompt_tokens": -1}', b'{"cached_tokens": %d}' % 10**400],
    ids=["too deep", "not UTF-8", "a negative count", "a huge count"],
)
async def test_a_damaged_receipt_counts_as_none(receipt):
    answer, _ = await answer_in([response_with(receipt, is_stream=True)])

    assert (answer.is_complete, answer.first_receipt, answer.last_receipt) == (True, None, None)


@pytest.mark.parametrize(
    "shape", ['{"prompt_cache_key": %s}', '{"prompt": %s}', '{"messages": [{"content": [{"source": %s}]}]}']
)
def test_a_gateway_finds_the_conversation_of_a_body_that_is_nearly_too_deep(shape):
    bodies = [(shape % value).encode() for value in NEARLY_TOO_DEEP]

    assert {type(outline.conversation()) for outline in map(quick_outline, bodies) if outline} == {bytes}
    with pytest.raises(RequestError, match="recursion limit"):
        lenient_outline(bodies[-1])
