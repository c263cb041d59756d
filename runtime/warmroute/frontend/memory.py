"""Keeps a frontend's memory small, and its garbage collections short."""

import ctypes
import gc


def give_back_memory() -> None:
    """Building a tokenizer takes twice what it keeps, and glibc would hold on to the rest."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def freeze_start_up() -> None:
    """What has been imported stays for good. A full collection that visited it would pause every stream."""
    gc.collect()
    gc.freeze()
