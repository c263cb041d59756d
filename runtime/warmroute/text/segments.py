"""Tokenizes a chat message by message, so that only its new messages cost anything."""

import threading
from array import array
from collections import OrderedDict
from sys import getsizeof

from warmroute.text.tokenizer import Tokenizer

# Three to four million tokens of prose.
_MAX_BYTES = 32 << 20
# The key, and the place in the dictionary.
_ENTRY_BYTES = 300
# A salt, a text, and whether the divider stands before it.
_Key = tuple[str | None, str, bool]


class SegmentCache:
    """Cuts a text before each copy of one added token. A tokenizer cuts there too, so the ids are those of the whole.

    Threads may share it.
    """

    def __init__(self, tokenizer: Tokenizer, sample: str, max_bytes: int = _MAX_BYTES) -> None:
        """`sample` is a rendered chat, which shows what the model puts between messages."""
        self._tokenizer = tokenizer
        self._divider = max(filter(sample.count, tokenizer.dividers), key=sample.count, default=None)
        self._spare_bytes = max_bytes
        # The least recently used comes first.
        self._segments: OrderedDict[_Key, tuple[_Key, array[int]]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None) -> "array[int]":
        """Adds no special tokens. Salts share nothing, or the time of an answer could give a prompt away."""
        segments = []
        for number, part in enumerate(text.split(self._divider) if self._divider else [text]):
            key = (salt, part, number > 0)
            with self._lock:
                if found := self._segments.get(key):
                    # By the key that is stored, which spares a second comparison of the text.
                    self._segments.move_to_end(found[0])
            segments.append(found[1] if found else self._add(key))
        return array("I", b"".join(segments))

    def _add(self, key: _Key) -> "array[int]":
        _, text, is_divided = key
        # With its divider, since SentencePiece treats the very start of a text differently.
        whole = f"{self._divider}{text}" if is_divided else text
        segment = array("I")
        segment.fromlist(self._tokenizer.encode(whole, add_special_tokens=False))
        with self._lock:
            if self._segments.setdefault(key, (key, segment))[1] is segment:
                self._spare_bytes -= _size(key, segment)
            while self._spare_bytes < 0:
                self._spare_bytes += _size(*self._segments.popitem(last=False)[1])
        return segment


def _size(key: _Key, segment: "array[int]") -> int:
    salt, text, _ = key
    # Not the text's `getsizeof`, which can change. A character takes up to 4 bytes.
    return _ENTRY_BYTES + len(salt or "") + len(text) * (1 if text.isascii() else 4) + getsizeof(segment)
