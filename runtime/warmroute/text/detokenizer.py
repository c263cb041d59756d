"""Tokens to text as they arrive, in whole characters."""

from collections.abc import Sequence

from warmroute.text.tokenizer import Tokenizer

# A token's text depends on those just before it: SentencePiece drops the space that opens a text.
_CONTEXT_TOKENS = 8
_MAX_HELD_BYTES = 256


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        skip_special_tokens: bool,
        spaces_between_special_tokens: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        # Some decoders put a space between two of these.
        self._joined_tokens = {} if skip_special_tokens or spaces_between_special_tokens else tokenizer.added_tokens
        self._last_id = -1
        context = list(prompt_ids[-_CONTEXT_TOKENS:])
        # The library would replay a context that ends inside a character as if it were output.
        while context and tokenizer.decode(context).endswith("\ufffd"):
            context.pop()
        self._restart(context)

    def add(self, token_id: int) -> str:
        text = self._decode(token_id)
        if self._last_id in self._joined_tokens:
            text = self._joined_tokens.get(token_id, text)
        self._last_id = token_id
        return text

    def _decode(self, token_id: int) -> str:
        try:
            text = self._step(token_id)
        except Exception:
            # Invalid UTF-8 can change how earlier tokens decode, which the library reports with a bare Exception.
            self._restart([])
            text = self._step(token_id)
        if text is None:
            return self._hold(token_id)
        self._held = b""
        return text

    def _hold(self, token_id: int) -> str:
        """The library takes a U+FFFD at the end for an incomplete character, and decodes it again with each token.

        But an answer can really have that character, or a long run of invalid bytes.
        """
        if self._skip_special_tokens and self._tokenizer.is_special(token_id):
            return ""
        self._held += self._tokenizer.token_bytes(token_id)
        text = self._held.decode(errors="replace")
        if not (text and text.encode() == self._held) and len(self._held) < _MAX_HELD_BYTES:
            return ""
        self._restart(self._tokenizer.neutral_context)
        return text

    def _restart(self, context: list[int]) -> None:
        self._step = self._tokenizer.decode_stream(context, skip_special_tokens=self._skip_special_tokens)
        self._held = b""
