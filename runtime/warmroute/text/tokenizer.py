"""Wraps the tokenizers library, and caches the token ids of a chat's messages.

The frontend's image has tokenizers 1.0, while vLLM holds a worker at 0.23, so both must work.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import tokenizers
from msgspec import Struct

# Byte-level BPE writes the bytes that are not printable as the characters from 256 on.
_UNPRINTABLE = {256 + place: byte for place, byte in enumerate([*range(33), *range(127, 161), 173])}
_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")


class Tokenizer:
    """One model's tokenizer. It has no mutable state, so threads may share it."""

    def __init__(self, tokenizer_json: str) -> None:
        loaded: Any = tokenizers.Tokenizer.from_str(tokenizer_json)
        self.is_compiled = hasattr(loaded, "compile")
        # A file can ask for truncation or padding, which would silently change prompts.
        if self.is_compiled:
            loaded.truncation = loaded.padding = None
            loaded = loaded.compile()
        else:
            loaded.no_truncation()
            loaded.no_padding()
        self._inner = loaded
        vocabulary: dict[str, int] = loaded.get_vocab()
        self.max_token_id = max(vocabulary.values())
        self.max_token_chars = max(map(len, vocabulary))
        added = loaded.added_tokens if self.is_compiled else loaded.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.dividers = _dividers(added.values())
        self._anchor_ids = self.encode("a", add_special_tokens=False)
        # What add_special_tokens puts before a text, such as BOS.
        wrapped = self.encode("a", add_special_tokens=True)
        self.opening_tokens = wrapped.index(self._anchor_ids[0]) if self._anchor_ids else 0
        self._anchor_chars = len(self.decode(self._anchor_ids))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # In 0.23 only the batch call releases the GIL.
        ids: list[int] = self._inner.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_packed(self, text: str) -> bytes:
        """Returns the ids as the bytes of an array, with no special tokens.

        With tokenizers 1.0 it takes half the time of `encode`, as it makes no list.
        """
        if not self.is_compiled:
            return array("I", self.encode(text, add_special_tokens=False)).tobytes()
        # Only a frontend needs NumPy, which takes 15 MB.
        import numpy as np

        ids = np.from_dlpack(self._inner.encode(text, add_special_tokens=False).ids_dlpack)
        return ids.astype(np.uint32).tobytes()

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._inner.decode(token_ids, skip_special_tokens=False)
        return text

    def token_text(self, token_id: int) -> str:
        """Returns a token's text in mid-sentence. At the start, SentencePiece would drop its opening space."""
        return self.decode([*self._anchor_ids, token_id])[self._anchor_chars :]

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's text in UTF-8, which can be just part of a character."""
        text, piece = self.token_text(token_id), self.piece(token_id)
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if byte := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.translate(_UNPRINTABLE).encode("latin-1", errors="replace")

    def piece(self, token_id: int) -> str:
        """Returns a token as the vocabulary spells it."""
        return self._inner.id_to_token(token_id) or ""

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def is_special(self, token_id: int) -> bool:
        return token_id in self.added_tokens and not self._inner.decode([token_id], skip_special_tokens=True)

    @property
    def neutral_context(self) -> list[int]:
        """Some ids to put before a stream that starts in the middle of a text."""
        return list(self._anchor_ids)

    def decode_stream(self, context_ids: list[int], *, skip_special_tokens: bool) -> Callable[[int], str | None]:
        """Returns a function from the next token to its text, or to None while a character is incomplete."""
        if self.is_compiled:
            return partial(self._inner.decode_stream(context_ids, skip_special_tokens).step)
        stream_type: Any = tokenizers.decoders.DecodeStream
        return partial(stream_type(ids=context_ids, skip_special_tokens=skip_special_tokens).step, self._inner)


def _dividers(added_tokens: Collection[Any]) -> list[str]:
    """Returns the added tokens before which a text can be cut without a change to its ids."""
    # No other token can begin earlier and reach into a divider, if none has a divider's first character further on.
    inner = {char for token in added_tokens for char in token.content[1:]}
    # These take in what is before them, or match only in some places.
    fickle = [token.content for token in added_tokens if token.lstrip or token.single_word or token.normalized]
    return [
        text
        for token in added_tokens
        # After a word or a space, a bracket is as good as the end of the text.
        if (text := token.content).startswith(("<", "["))
        and text[0] not in inner
        and not any(other.startswith(text) for other in fickle)
    ]


# Three to four million tokens of prose.
_MAX_BYTES = 32 << 20
# The objects around a text and its ids, and their place in the dictionary.
_ENTRY_BYTES = 380
# A salt, a text, and whether the divider stands before it.
_Key = tuple[str | None, str, bool]


class _Segment(Struct, frozen=True, gc=False):
    """One message's token ids, and the memory that it takes in the cache."""

    key: _Key
    packed_ids: bytes
    size_bytes: int


class SegmentCache:
    """Tokenizes a chat message by message, so that only its new messages cost anything.

    It cuts the text before each copy of one added token. A tokenizer cuts there too, so the ids are those of the whole.
    Threads may share it.
    """

    def __init__(self, tokenizer: Tokenizer, sample: str, max_bytes: int = _MAX_BYTES) -> None:
        """`sample` is a rendered chat, which shows what the model puts between messages."""
        self._tokenizer = tokenizer
        self._divider = max(filter(sample.count, tokenizer.dividers), key=sample.count, default=None)
        self._spare_bytes = max_bytes
        # The least recently used comes first.
        self._segments: OrderedDict[_Key, _Segment] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None) -> "array[int]":
        """Adds no special tokens. Salts share nothing, or the time of an answer could give a prompt away."""
        parts = text.split(self._divider) if self._divider else [text]
        keys = [(salt, part, number > 0) for number, part in enumerate(parts)]
        with self._lock:
            segments = {key: segment for key in keys if (segment := self._segments.get(key))}
            for segment in segments.values():
                # By the key that is stored, which spares a second comparison of the text.
                self._segments.move_to_end(segment.key)
        # Nothing else comes between the calls of the tokenizer, so its tables stay in the CPU's caches.
        added = {key: self._tokenize(key) for key in dict.fromkeys(keys) if key not in segments}
        with self._lock:
            for key, segment in added.items():
                if self._segments.setdefault(key, segment) is segment:
                    self._spare_bytes -= segment.size_bytes
            while self._spare_bytes < 0:
                self._spare_bytes += self._segments.popitem(last=False)[1].size_bytes
        segments |= added
        return array("I", b"".join([segments[key].packed_ids for key in keys]))

    def _tokenize(self, key: _Key) -> _Segment:
        salt, text, is_divided = key
        # With its divider, since SentencePiece treats the very start of a text differently.
        packed_ids = self._tokenizer.encode_packed(f"{self._divider}{text}" if is_divided else text)
        # Not the text's `getsizeof`, which can change. A character takes up to 4 bytes.
        text_bytes = len(salt or "") + len(text) * (1 if text.isascii() else 4)
        return _Segment(key, packed_ids, _ENTRY_BYTES + text_bytes + len(packed_ids))
