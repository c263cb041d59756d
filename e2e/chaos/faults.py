"""Each fault breaks something and mends it. One to a process, one to etcd and one to files can overlap."""

import math
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from itertools import chain
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from e2e.chaos import PATIENCE_S
from e2e.chaos.rig import WORKERS, Rig
from e2e.harness.host import wait_until
from warmroute.spec.nodes import FOLLOWER_STATUS

# A frontend moves a silent worker's streams after 4 s.
_FREEZES_S = (4.5, 6)


def _replace(rig, numbers, signal_number, status):
    for number in numbers:
        rig.workers[number].popen.send_signal(signal_number)
    for number in numbers:
        assert rig.workers[number].popen.wait(PATIENCE_S) == status, rig.workers[number].stderr
        rig.start_worker(number)


def _one_of(rig, dice, numbers):
    return [dice.choice([number for number in numbers if number in rig.mortal_workers])]


def _suspend(process, seconds):
    process.popen.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.popen.send_signal(signal.SIGCONT)


def _shut(valve, seconds):
    valve.is_open = False
    time.sleep(seconds)
    valve.is_open = True


def kill_a_worker(rig, dice):
    _replace(rig, [dice.choice(rig.mortal_workers)], signal.SIGKILL, -signal.SIGKILL)


def kill_several_workers(rig, dice):
    numbers = dice.sample(rig.mortal_workers, dice.randint(2, len(rig.mortal_workers)))
    _replace(rig, numbers, signal.SIGKILL, -signal.SIGKILL)


def drain_a_worker(rig, dice):
    _replace(rig, _one_of(rig, dice, range(0, WORKERS, 2)), signal.SIGTERM, 0)


def have_a_worker_hand_over(rig, dice):
    _replace(rig, _one_of(rig, dice, range(1, WORKERS, 2)), signal.SIGTERM, 0)


def jam_an_engine(rig, dice):
    _replace(rig, [dice.choice(rig.mortal_workers)], signal.SIGUSR1, 1)


def freeze_a_worker(rig, dice):
    _suspend(dice.choice(rig.workers), dice.uniform(*_FREEZES_S))


def pause_a_worker(rig, dice):
    _suspend(dice.choice(rig.workers), dice.uniform(0.5, 3))


def drop_a_workers_packets(rig, dice):
    _shut(dice.choice(rig.worker_valves), dice.uniform(*_FREEZES_S))


def kill_a_groups_member(rig, dice):
    rig.member.popen.kill()
    assert rig.workers[0].popen.wait(PATIENCE_S) == FOLLOWER_STATUS, rig.workers[0].stderr
    rig.start_worker(0)


def kill_a_prefill_worker(rig, dice):
    _replace(rig, _one_of(rig, dice, (2, 3)), signal.SIGKILL, -signal.SIGKILL)


def kill_the_prefill_pool(rig, dice):
    _replace(rig, [2, 3], signal.SIGKILL, -signal.SIGKILL)


def kill_a_decode_worker(rig, dice):
    _replace(rig, _one_of(rig, dice, (0, 1)), signal.SIGKILL, -signal.SIGKILL)


def drain_a_prefill_worker(rig, dice):
    _replace(rig, [2], signal.SIGTERM, 0)


def freeze_a_prefill_worker(rig, dice):
    _suspend(dice.choice(rig.workers[2:]), dice.uniform(*_FREEZES_S))


def kill_the_embedder(rig, dice):
    assert rig.embedder.end(signal.SIGKILL, PATIENCE_S) == -signal.SIGKILL, rig.embedder.stderr
    rig.start_embedder()


def restart_a_frontend(rig, dice):
    number = dice.choice(rig.mortal_servers)
    assert rig.frontends[number].end(signal.SIGTERM, PATIENCE_S) == 0, rig.frontends[number].stderr
    rig.start_frontend(number)


def restart_a_gateway(rig, dice):
    number = dice.choice(rig.mortal_servers)
    assert rig.gateways[number].end(signal.SIGTERM, PATIENCE_S) == 0, rig.gateways[number].stderr
    rig.start_gateway(number)


def freeze_a_gateway(rig, dice):
    """For long enough that the other sets its share aside."""
    _suspend(dice.choice(rig.gateways), dice.uniform(2, 3))


def reconfigure_the_gateways(rig, dice):
    rig.configure_gateways(weight=dice.randint(2, 9))


def kill_an_etcd_member(rig, dice):
    rig.etcd.kill(numbers := [dice.randrange(3)])
    time.sleep(dice.uniform(1, 5))
    rig.etcd.start(numbers)


def freeze_an_etcd_member(rig, dice):
    _suspend(dice.choice(rig.etcd.members), dice.uniform(2, 8))


def take_etcd_away(rig, dice):
    rig.etcd.kill()
    time.sleep(dice.uniform(1, 12))
    rig.etcd.start()


def empty_etcd(rig, dice):
    rig.etcd.kill()
    rig.etcd.start(empty=True)


def revoke_every_lease(rig, dice):
    for lease in rig.etcd.ctl("lease", "list").splitlines()[1:]:
        # One may have run out meanwhile.
        with suppress(AssertionError):
            rig.etcd.ctl("lease", "revoke", lease)


def compact_behind_the_frontends_backs(rig, dice):
    rig.etcd_valve.is_open = False
    time.sleep(dice.uniform(1, 7))
    rig.etcd.compact()
    rig.etcd_valve.is_open = True


def _move_the_volume_aside(rig):
    """Deleting it in place would be a race with the workers that fill it."""
    aside = Path(tempfile.mkdtemp(dir=rig.volume.parent, prefix="old-volume-"))
    with suppress(FileNotFoundError):
        rig.volume.rename(aside)


def empty_the_volume(rig, dice):
    _move_the_volume_aside(rig)


def take_the_volume_away(rig, dice):
    """A file stands in its place, so that nothing can be read or written there."""

    def replace_it():
        _move_the_volume_aside(rig)
        with suppress(OSError):
            rig.volume.touch()
        return rig.volume.is_file()

    wait_until(replace_it, "the volume to go")
    time.sleep(dice.uniform(1, 3))
    rig.volume.unlink()


def lose_half_of_the_volumes_blocks(rig, dice):
    for block in list(rig.volume.glob("*/??/*"))[::2]:
        block.unlink(missing_ok=True)


def kill_the_sweepers(rig, dice):
    for worker in rig.workers:
        # Another fault may have ended the worker.
        with suppress(psutil.NoSuchProcess):
            for sweeper in worker.descendants() if worker.popen.poll() is None else ():
                sweeper.kill()


def swap_an_adapters_version(rig, dice):
    rig.adapters.swap_version()


def add_and_remove_an_adapter(rig, dice):
    rig.adapters.replace_guest(f"guest-{dice.getrandbits(48)}", has_files=True)


def list_an_adapter_that_has_no_files(rig, dice):
    rig.adapters.replace_guest(f"missing-{dice.getrandbits(48)}", has_files=False)


def touch_an_adapters_files(rig, dice):
    """Workers withdraw it, read it again, and find the same version."""
    Path(dice.choice(list(rig.adapters.folders.values())), "adapter_model.bin").touch()


_OF_ANY_WORKER = [
    kill_a_worker,
    kill_several_workers,
    drain_a_worker,
    have_a_worker_hand_over,
    freeze_a_worker,
    pause_a_worker,
    drop_a_workers_packets,
]
_OF_POOLS = [kill_a_groups_member, kill_a_prefill_worker, kill_a_decode_worker, freeze_a_prefill_worker]
_OF_SERVERS = [restart_a_frontend, restart_a_gateway, freeze_a_gateway, reconfigure_the_gateways]
_OF_ETCD = [
    kill_an_etcd_member,
    freeze_an_etcd_member,
    take_etcd_away,
    empty_etcd,
    revoke_every_lease,
    compact_behind_the_frontends_backs,
]
_OF_FILES = [
    empty_the_volume,
    take_the_volume_away,
    lose_half_of_the_volumes_blocks,
    kill_the_sweepers,
    swap_an_adapters_version,
    add_and_remove_an_adapter,
    list_an_adapter_that_has_no_files,
    touch_an_adapters_files,
]


class Track(NamedTuple):
    """Faults that come one after another, and what to wait for after each. Tracks run beside each other."""

    faults: list
    settle: Callable = lambda rig: None


_ETCD_TRACK = Track(_OF_ETCD, lambda rig: wait_until(rig.etcd.is_healthy, "etcd", PATIENCE_S))
OF_A_PLAIN_FLEET = [Track([*_OF_ANY_WORKER, jam_an_engine, *_OF_SERVERS], Rig.wait_until_whole), _ETCD_TRACK]
OF_A_POOLED_FLEET = [
    Track([*_OF_POOLS, kill_the_prefill_pool, drain_a_prefill_worker, kill_the_embedder], Rig.wait_until_whole),
    Track(_OF_FILES),
]
# All that the sim engine can have, and that leave one worker of each pool alive.
OF_A_SOAK = [
    Track([*_OF_ANY_WORKER, *_OF_POOLS, kill_the_embedder, *_OF_SERVERS], Rig.wait_until_whole),
    _ETCD_TRACK,
    Track(_OF_FILES),
]


def inject(rig, seed, tracks, *, rounds=sys.maxsize, for_s=math.inf):
    """A round has each of a track's faults once, in an order that the seed decides. Returns a count of each."""
    ends_at, has_failed = time.monotonic() + for_s, threading.Event()

    def run(number, track):
        dice, injected = Random(f"{seed} {number}"), Counter()
        for fault in chain.from_iterable(dice.sample(track.faults, len(track.faults)) for _ in range(rounds)):
            if time.monotonic() > ends_at or has_failed.is_set():
                break
            print(f"{time.strftime('%X')} {fault.__name__}\n", end="", flush=True)
            fault(rig, dice)
            injected[fault.__name__] += 1
            track.settle(rig)
            time.sleep(dice.uniform(0.5, 2.5))
        return injected

    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(run, *each) for each in enumerate(tracks)]
        try:
            return sum((each.result() for each in as_completed(runs)), Counter())
        finally:
            has_failed.set()
