"""Damages valid inputs, as values and as bytes, and gathers what a parser does with them that it should not.

Hypothesis builds an input from nothing, and few of those get past a parser's first check. These are one to four changes
away from a valid one. FUZZ_SCALE multiplies the number of examples, and FUZZ_SEED gives other ones.
"""

import asyncio
import json
import os
import traceback
from contextlib import contextmanager, suppress
from itertools import pairwise
from random import Random

_SCALE = float(os.environ.get("FUZZ_SCALE", "1"))
_SEED = os.environ.get("FUZZ_SEED", "0")
# Only a hang takes so long, however starved the machine is.
HANG_S = 20

_NUMBERS = [0, 1, -1, 2, 3, 20, 255, 1000, 0.0, -0.0, 0.5, -0.5, 1.0, 1e-320, 1e308, -1e308, 10**30, 10**400]
_NUMBERS += [edge + step for edge in (2**31, 2**32, 2**63, 2**64, -(2**63)) for step in (-1, 0)]
_NUMBERS += [float("nan"), float("inf"), float("-inf")]
_TEXTS = [
    "",
    " ",
    "\0",
    "\n",
    "\r\n",
    "\x1b[2J",
    "\ud83d",
    "\udc80",
    "\ufeff",
    "\u2028",
    "é",
    "İ",
    "²",
    "٣",
    "東京",
    "🌞",
]
_TEXTS += ["-1", "0", "1e999", "NaN", "null", "{}", "[]", "{", "(", "\\", '"', "{{ 1 }}", "%s", "<|im_end|>", "a" * 300]
_TEXTS += ["9" * 5000, "[" * 3000, '{"a":' * 3000, '{"a": "\\ud83d"}', '{"a": NaN}', '{"a": 1e999}', "#", "#/$defs/a"]
# In JSON this becomes a value that is about as deep as Python can go, which `json.dumps` could not write.
_DEEP = "<deep>"
_OTHERS = [_DEEP, None, True, False, [], {}, [[]], [None], [""], [{}], {"": ""}]
_PIECES = [
    b"\0",
    b"\xff",
    b"\xc3",
    b"\xed\xa0\x80",
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"\r",
    b"\n",
    b"\r\n",
    b"\n\n",
    b"\t",
]
_PIECES += [b"\\ud83d", b"\\u0000", b"1e999", b"9" * 400, b"9" * 5000, b"[" * 3000, b"\x91" * 3000, b"\xff" * 8]
_PIECES += [*(bytes([each]) for each in b'"\\,.:;=-+[]{} 09'), "²".encode(), "٣".encode(), "\u2028".encode()]


class Fuzzer:
    """Makes one test's examples. `seeds` are valid JSON values, and `names` are further keys that the parser knows."""

    def __init__(self, seeds, names=()):
        self.random = Random(_SEED)
        self._seeds = seeds
        self._known = {name: [] for name in sorted(names)}
        for holder, key in _places([json.loads(json.dumps(seeds))]):
            if isinstance(key, str):
                self._known.setdefault(key, []).append(holder[key])
        self._names = list(self._known) or [""]
        self._values = [value for values in self._known.values() for value in values] or _OTHERS
        self.finds = {}

    def examples(self, count):
        return range(max(1, round(count * _SCALE)))

    def value(self, seed=None):
        """One of the seeds, or the given value, with a few changes to its structure."""
        root = [_copy(self.random.choice(self._seeds) if seed is None else seed)]
        for _ in range(self.random.choice((1, 1, 1, 2, 2, 4))):
            self._change(*self.random.choice(list(_places(root))), root)
        return root[0]

    def json(self, seed=None):
        """As `value`, in JSON. One in five is damaged as bytes too."""
        text = json.dumps(self.value(seed), ensure_ascii=self.random.random() < 0.7)
        depth = self.random.randint(800, 1000)
        text = text.replace(json.dumps(_DEEP), "[" * depth + "1" + "]" * depth)
        return self.sometimes_damaged(text.encode(errors="backslashreplace"))

    def sometimes_damaged(self, data):
        return self.damaged(data) if self.random.random() < 0.2 else data

    def damaged(self, data):
        random = self.random
        if random.random() < 0.05:
            return random.randbytes(random.randrange(64))
        if random.random() < 0.05:
            data = data.decode(errors="replace").encode(random.choice(("utf-16", "utf-16-be", "utf-32", "utf-8-sig")))
        for _ in range(random.choice((1, 1, 2, 4))):
            start, other = random.randint(0, len(data)), random.randint(0, len(data))
            end = start + random.choice((0, 0, 1, 1, 1, 2, 8, len(data)))
            new = random.choice((b"", random.randbytes(1), data[other : other + 20], *random.choices(_PIECES, k=3)))
            data = data[:start] + new + data[end:]
        return data

    def pieces(self, data):
        """The data as a network could deliver it."""
        cuts = sorted({0, len(data), *self.random.choices(range(len(data) + 1), k=self.random.choice((0, 1, 3, 20)))})
        return [data[start:end] for start, end in pairwise(cuts)]

    @contextmanager
    def trying(self, example, *refusals):
        """Notes any exception but the `refusals`. Of those from one place, the shortest example is kept."""
        try:
            with suppress(*refusals):
                yield
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            self.note(f"{type(error).__name__} at {frame.filename}:{frame.lineno}", example, str(error)[:300])

    def note(self, kind, example, message=""):
        find = f"{message} for {example!r}"
        self.finds[kind] = min(find, self.finds.get(kind, find), key=len)

    def assert_no_finds(self):
        assert not self.finds, "".join(f"\n{kind}: {find[:2000]}" for kind, find in self.finds.items())

    def _change(self, holder, key, root):
        random, old = self.random, holder[key]
        kind = random.randrange(10)
        if kind == 0 and holder is not root:
            del holder[key]
        elif kind == 1:
            for _ in range(random.choice((1, 1, 1, 30, 90, 190))):
                holder[key] = [holder[key]] if key == 0 else {random.choice(self._names): holder[key]}
        elif kind == 2:
            holder[key] = self._any(key)
        elif isinstance(old, dict) or (kind < 5 and isinstance(root[0], dict)):
            name = random.choice(self._names) if random.random() < 0.9 else random.choice(_TEXTS)
            (old if isinstance(old, dict) else root[0])[name] = self._any(name)
        elif isinstance(old, list):
            old.insert(random.randint(0, len(old)), _copy(random.choice(old)) if old and kind % 2 else self._any(key))
        elif isinstance(old, str):
            holder[key] = self._text(old, key)
        else:
            holder[key] = random.choice(_NUMBERS) if type(old) in (int, float) else self._any(key)

    def _text(self, old, key):
        random = self.random
        if old.startswith("{") and len(old) < 500 and random.random() < 0.7:
            with suppress(ValueError):
                return json.dumps(self.value(json.loads(old)))
        at, odd = random.randint(0, len(old)), random.choice(_TEXTS)
        return random.choice((odd, old[:at], old[:at] + odd + old[at:], self._any(key)))

    def _any(self, key):
        """Half of these are what the key has in some seed, so that valid parts meet in new ways."""
        own = self._known.get(key) or self._values
        return _copy(self.random.choice(self.random.choice((own, own, own, _NUMBERS, _TEXTS, _OTHERS))))


async def arriving(pieces):
    for piece in pieces:
        yield piece


def without_hanging():
    return asyncio.timeout(HANG_S)


def _copy(value):
    return json.loads(json.dumps(value))


def _places(root):
    """Yields each value's container and its key there."""
    holders = [root]
    for holder in holders:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                holders.append(holder[key])
