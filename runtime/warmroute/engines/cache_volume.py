"""Looks after the volume on which workers keep what they download and compile."""

import os
import tempfile
import time
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

from warmroute.protocol.errors import VolumeUnwritableError

# Another worker may be downloading now, but it writes to its file far more often than this.
_ABANDONED_S = 24 * 3600


def prepare_cache_volume(folder: Path) -> None:
    """Raises unless the volume can be written to, and deletes the downloads that killed workers have left on it."""
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise VolumeUnwritableError(
            f"the user {os.getuid()} cannot write to the cacheVolume ({error.strerror}). Kubernetes does not change "
            "the owner of a ReadWriteMany volume: give it to that user, or set runAsUser in worker.podTemplate"
        ) from None
    for path in Path(os.environ.get("HF_HOME") or folder / ".cache/huggingface").glob("hub/*/blobs/*.incomplete"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_S:
                path.unlink()


def keep_kernels_on(folder: Path, environment: MutableMapping[str, str]) -> None:
    """The volume is a worker's home, where most caches lie anyway. This sees to the rest. The user's own values win."""
    defaults = {
        # These three would lie in /tmp. vLLM moves the first by itself, but only once it compiles the whole model.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / ".cache/torchinductor"),
        "CUTE_DSL_CACHE_DIR": str(folder / ".cache/cute_dsl"),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(folder / ".cache/flash_attention"),
        # The most that the CUDA driver allows. It would evict one model's kernels for another's.
        "CUDA_CACHE_MAXSIZE": str(4 << 30),
        # vLLM's key for a compiled model has this port in it, so a free one picked at random would never hit. A pod has
        # all ports to itself, and this is vLLM's default.
        "VLLM_NIXL_SIDE_CHANNEL_PORT": "5600",
    }
    for name, value in defaults.items():
        environment.setdefault(name, value)
