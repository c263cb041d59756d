"""How a worker times its start, follows a download, and keeps its kernels."""

import json

import pytest

from warmroute.engines.cache_volume import keep_kernels_on
from warmroute.engines.downloads import DownloadWatch
from warmroute.engines.start_timer import StartTimer
from warmroute.engines.vllm.phases import PhaseReader
from warmroute.protocol.starts import Download

FILES = {
    "model-00001-of-00002.safetensors": {"size": 600, "blob_id": "pointer-1", "lfs_sha256": "one"},
    "model-00002-of-00002.safetensors": {"size": 400, "blob_id": "pointer-2", "lfs_sha256": "two"},
    "consolidated.safetensors": {"size": 1000, "blob_id": "pointer-3", "lfs_sha256": "whole"},
    "config.json": {"size": 10, "blob_id": "config"},
}


def test_a_download_interrupts_a_phase_and_a_start_never_goes_back():
    now = [0]
    timer = StartTimer(lambda: now[0], elapsed_s=2)

    def after(seconds):
        now[0] += seconds
        return timer

    after(10).reach("load")
    after(1).wait_for("download", Download(1, 16 * 10**9))
    after(30).wait_for("download", Download(4 * 10**9, 16 * 10**9))
    assert str(timer.report()) == "download for 30 s, 4.0 of 16.0 GB (25%), after init 12 s, load 1 s"
    after(90).wait_for(None)
    after(19).reach("compile")
    after(5).reach("load")
    after(40).reach("warm-up")
    after(8).finish()
    after(1000).wait_for("download", Download(1))

    assert str(timer.report()) == "205 s: init 12 s, download 120 s, load 20 s, compile 45 s, warm-up 8 s"


@pytest.mark.parametrize("piece_bytes", [1, 7, 1000])
def test_vllms_log_names_the_phases_however_it_is_cut(piece_bytes):
    reader, phases = PhaseReader(timer := StartTimer()), []
    for line in (
        b"(EngineCore pid=7) INFO Initializing a V1 LLM engine\n",
        b"(Worker_TP0 pid=8) INFO Loading model from scratch...\n",
        b'{"message": "Model loading took 15.3 GiB memory and 9.1 seconds"}\n',
        b"(Worker_TP1 pid=9) INFO Loading model from scratch...\n",
        b"(EngineCore pid=7) INFO GPU KV cache size: 402,112 tokens\n",
    ):
        for start in range(0, len(line), piece_bytes):
            reader.read(line[start : start + piece_bytes])
        phases.append(timer.report().phase)

    assert phases == ["init", "load", "compile", "compile", "warm-up"]


@pytest.fixture
def blobs(tmp_path):
    for name in ("blobs", "trees"):
        (tmp_path / name).mkdir()
    (tmp_path / "trees/commit.json").write_text(json.dumps({"format_version": 1, "files": FILES}))
    return tmp_path / "blobs"


def test_a_download_counts_the_shards_of_one_format_and_not_what_a_killed_worker_left(blobs):
    (blobs / "one.dead.incomplete").write_bytes(bytes(500))
    watch = DownloadWatch(blobs.parent)
    seen = [watch.look()]

    (part := blobs / "one.live.incomplete").write_bytes(bytes(100))
    seen.append(watch.look())
    part.rename(blobs / "one")
    seen.append(watch.look())
    (part := blobs / "two.live.incomplete").write_bytes(bytes(300))
    seen.append(watch.look())
    part.rename(blobs / "two")

    assert [*seen, watch.look()] == [None, Download(100, 1000), Download(600, 1000), Download(900, 1000), None]


def test_another_workers_download_shows_and_without_a_list_of_files_it_has_no_total(blobs):
    (blobs.parent / "trees/commit.json").write_text("{")
    (part := blobs / "one.theirs.incomplete").write_bytes(bytes(100))
    watch = DownloadWatch(blobs.parent)
    part.write_bytes(bytes(200_000))

    assert str(watch.look()) == "0.2 MB"


def test_caches_that_would_lie_in_tmp_go_to_the_volume_unless_the_user_has_placed_them(tmp_path):
    keep_kernels_on(tmp_path, environment := {"CUTE_DSL_CACHE_DIR": "/mine"})

    assert environment["TORCHINDUCTOR_CACHE_DIR"] == f"{tmp_path}/.cache/torchinductor"
    assert environment["CUTE_DSL_CACHE_DIR"] == "/mine"
