"""The three flags that give the time of a simulated step."""

import argparse
from collections.abc import Callable

from msgspec.structs import astuple

from warmroute.engines.flags import duration
from warmroute.protocol.frames import Rates

# In the order of the fields of Rates: each flag's units in a second, and its help.
RATE_FLAGS = {
    "step_ms": (1e3, "a step's fixed time"),
    "prefill_us_per_token": (1e6, "added for each prompt token computed"),
    "kv_ns_per_token": (1e9, "added for each token attended to"),
}


def add_rate_flags(add_flag: Callable[..., object]) -> None:
    for (name, (unit, meaning)), rate in zip(RATE_FLAGS.items(), astuple(Rates()), strict=True):
        add_flag(f"--{name.replace('_', '-')}", help=meaning, default=f"{rate * unit:g}", type=duration, metavar="X")


def read_rates(flags: argparse.Namespace) -> Rates:
    return Rates(*(getattr(flags, name) / unit for name, (unit, _) in RATE_FLAGS.items()))
