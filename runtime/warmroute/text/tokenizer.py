"""One interface over tokenizers 1.0, which the frontend image has, and 0.23, at which vLLM holds a worker."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import tokenizers

# Byte-level BPE writes the bytes that are not printable as the characters from 256 on.
_UNPRINTABLE = {256 + place: byte for place, byte in enumerate([*range(33), *range(127, 161), 173])}
_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")


class Tokenizer:
    """Has no mutable state, so threads may share it."""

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

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._inner.decode(token_ids, skip_special_tokens=False)
        return text

    def token_text(self, token_id: int) -> str:
        """Its text in the middle of a sentence. At the start, SentencePiece would drop its opening space."""
        return self.decode([*self._anchor_ids, token_id])[self._anchor_chars :]

    def token_bytes(self, token_id: int) -> bytes:
        """The same in UTF-8, of which a token can hold just part of a character."""
        text, piece = self.token_text(token_id), self.piece(token_id)
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if byte := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.translate(_UNPRINTABLE).encode("latin-1", errors="replace")

    def piece(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return self._inner.id_to_token(token_id) or ""

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def is_special(self, token_id: int) -> bool:
        return token_id in self.added_tokens and not self._inner.decode([token_id], skip_special_tokens=True)

    @property
    def neutral_context(self) -> list[int]:
        """For a stream that starts in the middle of a text."""
        return list(self._anchor_ids)

    def decode_stream(self, context_ids: list[int], *, skip_special_tokens: bool) -> Callable[[int], str | None]:
        """A function from the next token to its text, or to None while a character is incomplete."""
        if self.is_compiled:
            return partial(self._inner.decode_stream(context_ids, skip_special_tokens).step)
        stream_type: Any = tokenizers.decoders.DecodeStream
        return partial(stream_type(ids=context_ids, skip_special_tokens=skip_special_tokens).step, self._inner)


def _dividers(added_tokens: Collection[Any]) -> list[str]:
    """The added tokens before which a text can be cut without a change to its ids."""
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
