"""The shared volume: its limit, and workers that use a real folder with the sim engine."""

import os
import shutil
import sys
from subprocess import PIPE, Popen

import msgspec
import pytest

from runtime_tests.support.adapters import list_adapters
from runtime_tests.support.stack import cached_tokens, sim, text_of, until
from warmroute.engines.sim.tiers import FolderStorage
from warmroute.engines.volume import SharedVolume, identity_of
from warmroute.protocol.errors import SetupError
from warmroute.worker.sweeper import sweep

PROMPT = list(range(40, 201))


def used_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*/??/*"))


def volume_in(folder, model="m", limit_bytes=10_000):
    volume = SharedVolume(str(folder), identity_of(model), limit_bytes)
    volume.make_folder()
    return volume


def test_writers_never_pass_the_limit_between_sweeps_and_the_least_recently_used_blocks_go(tmp_path):
    volume, other = volume_in(tmp_path), volume_in(tmp_path, "another model")
    writers = [FolderStorage(each, 100) for each in (volume, other)]
    sweep(volume)
    for number in range(1, 60):
        writers[0].add([1, 2, 3])
        writers[number % 2].add(range(100 * number, 100 * number + 8))
        assert used_bytes(tmp_path) <= 10_000
        if number % 3 == 0:
            blocks, _ = sweep(volume)

    assert used_bytes(tmp_path) >= 9000
    assert ({1, 2, 3} <= blocks, 200 in blocks, any(block // 100 % 2 for block in blocks)) == (True, False, False)


def test_room_that_is_still_being_written_to_is_not_given_out_again_unless_its_writer_has_died(tmp_path):
    volume = volume_in(tmp_path)
    sweep(volume)

    with volume.reserving(80, 100) as granted:
        sweep(volume)
        assert (granted, volume.change_room(int)) == (80, 2000)
        os.utime(*volume.reservations.iterdir(), (0, 0))
        sweep(volume)
        assert volume.change_room(int) == 10_000


def test_by_default_a_tenth_of_the_volume_stays_free(tmp_path):
    volume, disk = volume_in(tmp_path, limit_bytes=None), shutil.disk_usage(tmp_path)

    sweep(volume)

    assert volume.change_room(int) == pytest.approx(max(0, disk.free - disk.total / 10), abs=disk.total / 100)


def test_a_lower_limit_deletes_our_files_and_nothing_else(tmp_path):
    volume = volume_in(tmp_path)
    sweep(volume)
    FolderStorage(volume, 100).add(range(50))
    foreign = [tmp_path / "notes.txt", volume.folder / "00/weights.bin", tmp_path / "models/00/0000000000000001-0-"]
    for file in foreign:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(5000))
        os.utime(file, (0, 0))

    blocks, _ = sweep(volume_in(tmp_path, limit_bytes=1000))

    assert (len(blocks), all(file.exists() for file in foreign)) == (9, True)


@pytest.fixture
def start(stack, tmp_path):
    async def start(*flags):
        """Returns the worker, and the frontend's index of the volume."""
        tiers = ["--kv-offloading-size=1", f"--kv-shared-dir={tmp_path / 'kv'}", "--kv-shared-size-limit=1Gi"]
        worker = await stack.add_worker(sim(*tiers, *flags))
        await until((tmp_path / "kv/room").exists)
        await until(lambda: int((tmp_path / "kv/room").read_text() or 0))
        return worker, stack.connected()[worker.id].volume

    return start


async def test_a_worker_that_comes_after_the_last_has_died_loads_its_prefix_but_not_under_another_salt(stack, start):
    first, _ = await start()
    expected = text_of(await stack.complete(PROMPT))
    await stack.kill(first)

    second, index = await start()
    await until(lambda: len(index) == 10)
    again, salted = await stack.complete(PROMPT), await stack.complete(PROMPT, cache_salt="tenant")

    assert (text_of(again), cached_tokens(again), cached_tokens(salted)) == (expected, 160, 0)
    assert stack.metric("predicted_cached_tokens_total", worker=second.id) == 160
    assert stack.metric("tier_hit_tokens_total", tier="storage") == 160


async def test_an_adapters_blocks_serve_only_that_version_of_it(stack, start):
    first, _ = await start("--enable-lora", "--lora-load-ms=0")
    await list_adapters(stack, a="org/a")
    await stack.complete(PROMPT, model="a")
    await stack.kill(first)
    await start("--enable-lora", "--lora-load-ms=0")

    hits = [cached_tokens(await stack.complete(PROMPT, model=model)) for model in "ma"]
    await list_adapters(stack, a="org/a-2")

    assert [*hits, cached_tokens(await stack.complete(PROMPT, model="a"))] == [0, 160, 0]


async def test_another_worker_takes_over_the_sweeping_when_the_sweeper_dies(stack, start):
    first, index = await start()
    await start()
    await stack.kill(first)

    await stack.complete(PROMPT)

    await until(lambda: len(index) == 10)


def test_a_sweeper_ends_in_silence_when_nobody_reads_its_reports(tmp_path):
    command = [sys.executable, "-m", sweep.__module__, msgspec.json.encode(volume_in(tmp_path))]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as sweeper:
        sweeper.stdout.close()

        assert (sweeper.stderr.read(), sweeper.wait()) == (b"", 0)


async def test_blocks_of_another_layout_are_not_used(stack, start):
    first, _ = await start()
    await stack.complete(PROMPT)
    await stack.kill(first)

    await start("--block-size=32")

    assert cached_tokens(await stack.complete(PROMPT)) == 0


async def test_a_volume_that_is_gone_costs_no_answer_and_is_used_again_when_it_is_back(stack, start, tmp_path, caplog):
    _, index = await start()
    expected = text_of(await stack.complete(PROMPT))
    await until(lambda: len(index) == 10)

    (tmp_path / "kv").rename(tmp_path / "gone")
    (tmp_path / "kv").write_text("This is no folder.")
    await until(lambda: "cannot use the shared volume" in caplog.text)
    assert text_of(await stack.complete(PROMPT, cache_salt="new")) == expected

    (tmp_path / "kv").unlink()
    await until(lambda: not len(index))
    await stack.complete(PROMPT[:33], cache_salt="newer")
    await until(lambda: len(index) == 2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kv-shared-dir=kv"], "add --kv-offloading-size"),
        (["--kv-shared-size-limit=1Gi"], "add --kv-shared-dir"),
        (["--kv-shared-size-limit=200"], "as in 200Gi"),
        (["--kv-shared-size-limit=lots"], "is no size"),
    ],
)
def test_flags_that_make_no_volume_are_refused(flags, words):
    with pytest.raises(SetupError, match=words):
        sim(*flags)
