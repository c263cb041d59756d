"""Reads the values of flags. Each function raises the error that argparse shows."""

import re
from argparse import ArgumentTypeError

_FIGURE = re.compile(r"(ttft|latency)_(mean|p50|p90|p99)")


def port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) <= 65535):
        raise ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def origins(text: str) -> list[str]:
    """With commas between, or as a JSON list, which is how `vllm serve` takes them."""
    found = [
        origin.rstrip("/") for origin in re.findall(r"[^\s,\"']+", text.strip().removeprefix("[").removesuffix("]"))
    ]
    for origin in found:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*]+", origin):
            raise ArgumentTypeError(f"{origin!r} is not an origin: write https://HOST, https://HOST:PORT or *")
    return found


def positive(text: str) -> float:
    if not re.fullmatch(r"\d{0,6}(\.\d{0,6})?", text.strip()) or not text.strip(" .0"):
        raise ArgumentTypeError(f"{text!r} is not a decimal number above 0")
    return float(text)


def positives(text: str) -> list[float]:
    return [positive(part) for part in text.split(",")]


def latency_target(text: str) -> dict[str, float]:
    target = {}
    for part in names(text):
        figure, has_value, seconds = part.partition("=")
        if not (has_value and _FIGURE.fullmatch(figure)):
            raise ArgumentTypeError(f"{part!r} is not like ttft_p90=2: use ttft or latency, with mean, p50, p90 or p99")
        target[figure] = positive(seconds)
    return target
