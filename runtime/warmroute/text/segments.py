"""Tokenizes a chat message by message, so that only its new messages cost anything."""

import threading
from array import array
from collections import OrderedDict
from sys import getsizeof

from warmroute.text.tokenizer import Tokenizer

# Three to four million tokens of prose.
_MAX_BYTES = 32 << 20
# The key, and the place in the dictionary.
_ENTRY_BYTES = 200


class SegmentCache:
    """Cuts a text before each copy of one added token. A tokenizer cuts there too, so the ids are those of the whole.

    Threads may share it.
    """

    def __init__(self, tokenizer: Tokenizer, sample: str, max_bytes: int = _MAX_BYTES) -> None:
        """`sample` is a rendered chat, which shows what the model puts between messages."""
        self._tokenizer = tokenizer
        self._divider = max(filter(sample.count, tokenizer.dividers), key=sample.count, default=None)
        self._spare_bytes = max_bytes
        # By salt, text, and whether the divider opens it. The least recently used comes first.
        self._segments: OrderedDict[tuple[str | None, str, bool], array[int]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None) -> "array[int]":
        """Adds no special tokens. Salts share nothing, or the time of an answer could give a prompt away."""
        token_ids = array("I")
        parts = text.split(self._divider) if self._divider else [text]
        with self._lock:
            found = [self._find((salt, part, number > 0)) for number, part in enumerate(parts)]
        for number, segment in enumerate(found):
            token_ids += self._add((salt, parts[number], number > 0)) if segment is None else segment
        return token_ids

    def _find(self, key: tuple[str | None, str, bool]) -> "array[int] | None":
        if (segment := self._segments.get(key)) is not None:
            self._segments.move_to_end(key)
        return segment

    def _add(self, key: tuple[str | None, str, bool]) -> "array[int]":
        _, text, is_divided = key
        # With its divider, since SentencePiece treats the very start of a text differently.
        whole = f"{self._divider}{text}" if is_divided else text
        segment = array("I")
        segment.fromlist(self._tokenizer.encode(whole, add_special_tokens=False))
        with self._lock:
            if self._segments.setdefault(key, segment) is segment:
                self._spare_bytes -= _size(key, segment)
            while self._spare_bytes < 0:
                self._spare_bytes += _size(*self._segments.popitem(last=False))
        return segment


def _size(key: tuple[str | None, str, bool], segment: "array[int]") -> int:
    salt, text, _ = key
    # Not the text's `getsizeof`, which can change. A character takes up to 4 bytes.
    return _ENTRY_BYTES + len(salt or "") + len(text) * (1 if text.isascii() else 4) + getsizeof(segment)
