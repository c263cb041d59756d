"""The way out for a process that an engine will not let go of."""

import os
import threading

from warmroute.cli.terminal import say
from warmroute.protocol.log_lines import ERROR_PREFIX

# vLLM takes about 10 s to give up on a process of its own that hangs, and kill it.
_CLEANUP_S = 20


def exit_soon_at_the_latest(*, is_failure: bool) -> None:
    """A stuck engine can ignore its cancellation, or leave a thread that Python would wait for."""

    def leave() -> None:
        say(f"{ERROR_PREFIX}the engine has not stopped within {_CLEANUP_S} s: exiting without it")
        os._exit(int(is_failure))

    timer = threading.Timer(_CLEANUP_S, leave)
    timer.daemon = True
    timer.start()
