"""Whatever arrives from another process, in whatever pieces, it is understood or the connection ends with a reason."""

import asyncio
import json
import struct
from contextlib import closing

import msgspec
from msgspec import inspect

from runtime_tests.support.fuzzing import Fuzzer, arriving, without_hanging
from runtime_tests.support.stack import KEY, sim
from warmroute.bench.live.events import error_message, read_answer
from warmroute.bench.live.target import NoAnswerError
from warmroute.engines.chunks import Chunk
from warmroute.engines.server.client import _problem
from warmroute.gateway.upstream import FrontendConnection
from warmroute.protocol.channel import Channel, ChannelError, greet_worker
from warmroute.protocol.frames import VERSION, Frame
from warmroute.protocol.gateway import RECEIPT_MARK, Receipt
from warmroute.protocol.sse import event_data


class Transport(asyncio.Transport):
    """It leads nowhere, since the test hands the protocol its data."""

    def __init__(self):
        super().__init__({"socket": self})
        self._is_closing = False

    def abort(self):
        self._is_closing = True

    def is_closing(self):
        return self._is_closing

    def ignore(self, *_):
        pass

    write = setsockopt = pause_reading = resume_reading = ignore


def sample_of(shape, depth=0):
    """A valid value of one of msgspec's types, in which every field is filled in."""
    match shape:
        case inspect.StructType():
            fields = {field.encode_name: sample_of(field.type, depth + 1) for field in shape.fields}
            return list(fields.values()) if shape.array_like else fields | ({"type": shape.tag} if shape.tag else {})
        case inspect.UnionType():
            return sample_of(shape.types[0], depth)
        case inspect.CollectionType():
            return [sample_of(shape.item_type, depth)] if depth < 5 else []
        case inspect.TupleType():
            return [sample_of(each, depth) for each in shape.item_types]
        case inspect.DictType():
            return {"a": sample_of(shape.value_type, depth)} if isinstance(shape.key_type, inspect.StrType) else {}
        case inspect.LiteralType():
            return shape.values[0]
        case inspect.EnumType():
            return next(iter(shape.cls)).value
    simple = {inspect.IntType: 1, inspect.FloatType: 0.5, inspect.BoolType: True, inspect.StrType: "a"}
    return (simple | {inspect.BytesType: "bytes:abcd"}).get(type(shape))


def packable(value):
    """MessagePack has bytes, which the fuzzer's JSON lacks, and has no room for every number and text."""
    match value:
        case dict():
            return {packable(name): packable(each) for name, each in value.items()}
        case list():
            return [packable(each) for each in value]
        case str():
            text = value.encode(errors="replace")
            return text[6:] if text.startswith(b"bytes:") else text.decode()
        case int():
            return min(max(value, -(2**63)), 2**64 - 1)
    return value


def framed(payload):
    return struct.pack(">IB", len(payload), VERSION) + payload


FRAMES = [sample_of(shape) for shape in inspect.type_info(Frame).types]


async def frames_in(pieces):
    channel, frames = Channel(), []
    channel.connection_made(Transport())
    for piece in pieces:
        channel.data_received(piece)
    channel.connection_lost(None)
    try:
        while True:
            frames.append(repr(await channel.receive()))
    except ChannelError as error:
        return frames, str(error)


async def test_a_channel_gives_the_same_frames_and_the_same_end_however_damaged_bytes_arrive():
    fuzzer = Fuzzer(FRAMES)
    valid = [framed(msgspec.msgpack.encode(packable(frame))) for frame in FRAMES]
    assert len((await frames_in(valid))[0]) == len(FRAMES)

    for _ in fuzzer.examples(250):
        payload = fuzzer.sometimes_damaged(msgspec.msgpack.encode(packable(fuzzer.value())))
        wire = fuzzer.sometimes_damaged(framed(payload) + fuzzer.random.choice(valid))
        with fuzzer.trying(wire):
            async with without_hanging():
                assert await frames_in(fuzzer.pieces(wire)) == await frames_in([wire])

    fuzzer.assert_no_finds()


def frame_like(fuzzer, *kinds, **fields):
    frame = fuzzer.random.choice([each for each in FRAMES if each["type"] in kinds]) | fields
    return framed(msgspec.msgpack.encode(packable(fuzzer.value(frame))))


async def test_a_worker_outlasts_frames_that_are_well_formed_and_make_no_sense(stack):
    fuzzer, worker = Fuzzer(FRAMES), await stack.add_worker(sim("--max-model-len=256"))
    request = {"token_ids": [], "stopping": {"max_tokens": 2}, "sampling": {"seed": 1}}
    plain = {"request": request, "packed_ids": "bytes:a\0\0\0", "handoff": None, "is_prefill_only": False}

    for _ in fuzzer.examples(20):
        frames = [frame_like(fuzzer, "Submit", **plain), frame_like(fuzzer, "Submit", "Cancel", "Resync", "Ping")]
        with closing(await Channel.connect("127.0.0.1", stack.records[worker.id].port)) as channel:
            await greet_worker(channel, KEY, worker.id)
            channel.transport.write(b"".join(frames))
            response = await stack.complete(max_tokens=2)
        assert (response.status_code, stack.has_ended(worker)) == (200, False), frames


async def test_a_frontend_outlasts_steps_that_are_well_formed_and_make_no_sense(stack):
    fuzzer = Fuzzer(FRAMES)

    for _ in fuzzer.examples(5):
        worker = await stack.add_worker(sim("--max-model-len=256"))
        (session,) = worker._sessions
        session.channel.transport.write(step := frame_like(fuzzer, "Step"))
        await stack.kill(worker)
        assert not stack._tasks["fleet"].done(), step

    await stack.add_worker(sim())
    assert (await stack.complete(max_tokens=2)).status_code == 200


CHUNKS = [
    sample_of(inspect.type_info(Chunk)),
    {"choices": [{"text": "a", "finish_reason": "stop"}], "usage": {"prompt_tokens": 1, "completion_tokens": 2}},
    {"error": {"message": "a", "param": "a", "code": 400}, "detail": "a"},
]


async def data_in(pieces):
    return [data async for events in event_data(arriving(pieces)) for data in events]


async def test_a_damaged_stream_of_events_is_an_answer_or_a_named_failure():
    fuzzer, answers = Fuzzer(CHUNKS), 0

    for _ in fuzzer.examples(400):
        stream = fuzzer.sometimes_damaged(b": hello\r\n\r\ndata: %b\n\ndata: [DONE]\n\n" % fuzzer.json())
        with fuzzer.trying(stream, NoAnswerError):
            assert await data_in(fuzzer.pieces(stream)) == await data_in([stream])
            answer = await read_answer(arriving(fuzzer.pieces(stream)), 1)
            answers += 1
            assert answer.prompt_tokens > 0 < answer.output_tokens
            assert (answer.tbt_s or 0) >= 0

    fuzzer.assert_no_finds()
    assert answers


def test_a_servers_damaged_error_still_gives_a_message():
    fuzzer = Fuzzer(CHUNKS[-1:])

    for _ in fuzzer.examples(400):
        with fuzzer.trying(body := fuzzer.json()):
            assert 0 < len(error_message(body)) <= 300
        with fuzzer.trying(body):
            assert isinstance(_problem(body).message, str)

    fuzzer.assert_no_finds()


RECEIPT = sample_of(inspect.type_info(Receipt))
EVENTS = [b'data: {"text": "%d"}\n\n' % number for number in range(3)]


def response_with(receipt, *, is_stream):
    head = b"HTTP/1.1 200 OK\r\nx-warmroute-receipt: %b\r\n" % receipt
    if not is_stream:
        return head + b"content-length: 2\r\n\r\n{}"
    chunks = [*EVENTS[:-1], EVENTS[-1] + RECEIPT_MARK + receipt, b""]
    return head + b"transfer-encoding: chunked\r\n\r\n" + b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in chunks)


async def answer_in(pieces):
    connection = FrontendConnection()
    connection.connection_made(transport := Transport())
    answer, body = connection.send(b"", b""), b""
    for piece in pieces:
        if not transport.is_closing():
            connection.data_received(piece)
    connection.connection_lost(None)
    async with without_hanging():
        await answer.wait_for_head()
        while data := await answer.read():
            body += data
    return answer, body


async def test_a_gateway_reads_a_frontends_damaged_response_to_an_end():
    fuzzer = Fuzzer([RECEIPT])

    for number in fuzzer.examples(100):
        valid = response_with(json.dumps(RECEIPT).encode(), is_stream=bool(number % 2))
        answer, body = await answer_in(fuzzer.pieces(valid))
        assert (body, answer.last_receipt) == (b"".join(EVENTS) if number % 2 else b"{}", Receipt(**RECEIPT))

        response = fuzzer.sometimes_damaged(response_with(fuzzer.json(), is_stream=bool(number % 2)))
        with fuzzer.trying(response):
            answer, body = await answer_in(fuzzer.pieces(response))
            assert answer.is_complete != answer.is_lost
            assert RECEIPT_MARK not in body
            # The counts are added to a team's usage, and to counters that cannot go down.
            receipt = answer.last_receipt or Receipt()
            assert all(0 <= count < 2**63 for count in msgspec.structs.astuple(receipt)[:3])

    fuzzer.assert_no_finds()
