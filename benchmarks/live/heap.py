"""Runs `warmroute`, and on SIGUSR2 prints what its heap holds, in counts that freed memory has no part in."""

import ctypes
import gc
import json
import signal
import sys
from collections import Counter

from warmroute.cli.main import main


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _MallocInfo


def _print_census(*_):
    garbage = gc.collect()
    blocks, malloc = sys.getallocatedblocks(), _mallinfo()
    census = {"garbage": garbage, "blocks": blocks, "malloc_bytes": malloc.uordblks + malloc.hblkhd}
    census["types"] = Counter(type(each).__qualname__ for each in gc.get_objects())
    print(json.dumps(census), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR2, _print_census)
    main()
