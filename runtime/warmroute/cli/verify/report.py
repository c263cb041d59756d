"""The lines that `warmroute verify` prints, which people paste into public bug reports."""

import base64
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote, urlsplit

from warmroute.observability.logs import printable
from warmroute.spec.models import CLIENT_KEY_VARIABLE

# A server's message is cut to a length, which can leave the start of a secret. Fewer characters give little away.
_TELLING_CHARS = 8
_NAME_COLUMNS = 32


@dataclass(frozen=True)
class Check:
    """What one check has found. The detail can hold a server's text."""

    outcome: Literal["PASS", "FAIL", "SKIP"]
    name: str
    detail: str
    # What it has measured, each under its name.
    figures: Sequence[tuple[str, str]] = ()


class Screen:
    """Makes text from elsewhere fit to show: it hides the key and the URLs' passwords, and leaves plain ASCII."""

    def __init__(self, urls: Iterable[str]) -> None:
        secrets = {os.environ.get(CLIENT_KEY_VARIABLE, "").strip()}
        for url in map(urlsplit, urls):
            if url.username is not None:
                # A token can stand in the user's place.
                secret, pair = url.password or url.username, unquote(f"{url.username}:{url.password or ''}")
                secrets |= {secret, unquote(secret), base64.b64encode(pair.encode("latin-1", "replace")).decode()}
        starts = {each[:end] for each in secrets for end in range(min(len(each), _TELLING_CHARS), len(each) + 1)}
        self._hidden = sorted(filter(None, starts), key=len, reverse=True)

    def safe(self, text: str) -> str:
        for secret in self._hidden:
            text = text.replace(secret, "***")
        return printable(text).encode("ascii", "backslashreplace").decode()

    def lines(self, check: Check) -> str:
        rows = [(check.outcome, check.name, self.safe(check.detail)), *(("", *figure) for figure in check.figures)]
        return "\n".join(f"{outcome:<6}{name:<{_NAME_COLUMNS}}{text}" for outcome, name, text in rows)


def has_passed(checks: Sequence[Check]) -> bool:
    return all(check.outcome != "FAIL" for check in checks)


def verdict(checks: Sequence[Check]) -> str:
    counts = Counter(check.outcome for check in checks)
    tally = f"{counts['PASS']} passed, {counts['FAIL']} failed, {counts['SKIP']} skipped"
    return f"Verdict: {'PASS' if has_passed(checks) else 'FAIL'} ({tally})"
