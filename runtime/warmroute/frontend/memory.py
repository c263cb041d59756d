"""Keeps a frontend's memory small, and its garbage collections short."""

import ctypes
import gc


def give_back_memory() -> None:
    """glibc would hold on to what a large request, or the building of a tokenizer, has taken for a moment."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def freeze_start_up() -> None:
    """What has been imported stays for good. A full collection that visited it would pause every stream."""
    gc.collect()
    gc.freeze()
