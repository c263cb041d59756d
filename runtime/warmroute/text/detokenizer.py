"""Turns any engine's tokens into text as they arrive, and decides where the answer ends."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence

from warmroute.protocol.deltas import FinishReason, Logprob, PositionLogprobs
from warmroute.protocol.requests import TokenRequest
from warmroute.text.tokenizer import Tokenizer


class Detokenizer:
    """Makes one answer's text, and applies its stop tokens, stop strings and limit.

    Its output depends on the tokens alone and not on how they are grouped, so another worker can replay it.
    """

    def __init__(self, tokenizer: Tokenizer, request: TokenRequest, eos_token_ids: Collection[int]) -> None:
        stopping = self._stopping = request.stopping
        self._stop_ids = {*stopping.stop_token_ids, *(() if stopping.ignore_eos else eos_token_ids)}
        self._own_eos_ids = () if stopping.ignore_eos else eos_token_ids
        self._detokenizer = TokenDecoder(
            tokenizer,
            request.token_ids,
            skip_special_tokens=request.skip_special_tokens,
            spaces_between_special_tokens=request.spaces_between_special_tokens,
        )
        self._scanner = StopScanner(stopping.stop, include_stop=stopping.include_stop_str)
        self._count = 0
        self.finish_reason: FinishReason | None = None
        # The request's stop string or stop token, if one ended the answer.
        self.stop_reason: int | str | None = None

    def add(self, token_ids: Iterable[int]) -> tuple[list[int], str]:
        """Returns the tokens that count, which leaves out any past the end, and the text to send."""
        kept: list[int] = []
        text = ""
        for token_id in token_ids:
            if self.finish_reason:
                break
            kept.append(token_id)
            text += self._add_one(token_id)
        return kept, text

    def finish(self, reason: FinishReason) -> str:
        """Ends the answer unless it has ended, and returns the text that was held back."""
        if self.finish_reason:
            return ""
        self.finish_reason = reason
        return self._scanner.release()

    def _add_one(self, token_id: int) -> str:
        self._count += 1
        may_stop = self._count > self._stopping.min_tokens
        is_stop_token = may_stop and token_id in self._stop_ids
        if is_stop_token and token_id not in self._own_eos_ids:
            self.stop_reason = token_id
        if is_stop_token and not self._stopping.include_stop_str:
            return self.finish("stop")
        text, stop = self._detokenizer.add(token_id), None
        if self._stopping.stop:
            text, stop = self._scanner.add(text, may_stop=may_stop)
        if stop or is_stop_token:
            self.stop_reason = stop or self.stop_reason
            return text + self.finish("stop")
        if self._count >= self._stopping.max_tokens:
            return text + self.finish("length")
        return text


# A token's text depends on those just before it: SentencePiece drops the space that opens a text.
_CONTEXT_TOKENS = 8
_MAX_HELD_BYTES = 256


class TokenDecoder:
    """Decodes tokens one at a time, and holds text back until its characters are whole."""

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
        try:
            text = self._step(token_id)
        except Exception:
            # Invalid UTF-8 can change how earlier tokens decode, which the library reports with a bare Exception.
            self._restart([])
            text = self._step(token_id)
        if text is None:
            text = self._hold(token_id)
        else:
            self._held = b""
        if self._last_id in self._joined_tokens:
            text = self._joined_tokens.get(token_id, text)
        self._last_id = token_id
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


class StopScanner:
    """Finds stop strings in text that arrives in pieces."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._window = max(map(len, stops), default=1) - 1
        # The end of the text so far, in which a stop string may have begun.
        self._tail = ""

    def add(self, piece: str, *, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop string that ended in this piece, if one did."""
        old = len(self._tail)
        text = self._tail + piece
        matches = [
            (start + len(stop), order, start)
            for order, stop in enumerate(self._stops if may_stop else ())
            if (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if matches:
            # As in vLLM, the one that ends first wins, and then the one listed first.
            end, order, start = min(matches)
            self._tail = ""
            return text[old:end] if self._include_stop else text[:start], self._stops[order]
        cut = max(0, len(text) - self._window)
        self._tail = text[cut:]
        return piece if self._include_stop else text[:cut], None

    def release(self) -> str:
        """Returns what was held back, once the stream has ended for another reason."""
        return "" if self._include_stop else self._tail


# A character has at most four bytes.
_MAX_CHARACTER_TOKENS = 4
_BROKEN = "\ufffd"


class LogprobDecoder:
    """Gives each logprob its token's text. As in vLLM, a character belongs to the token that completes it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # The tokens of a character that is not yet complete.
        self._open: deque[int] = deque(maxlen=_MAX_CHARACTER_TOKENS)

    def decode(self, position: PositionLogprobs) -> PositionLogprobs:
        decoded = [Logprob(entry.token_id, entry.logprob, entry.rank, self._text(entry.token_id)) for entry in position]
        self.skip(position[0].token_id)
        return decoded

    def skip(self, token_id: int) -> None:
        if self._tokenizer.decode([*self._open, token_id]).endswith(_BROKEN):
            self._open.append(token_id)
        else:
            self._open.clear()

    def _text(self, token_id: int) -> str:
        text = self._tokenizer.token_text(token_id)
        if text.endswith(_BROKEN):
            text = self._tokenizer.decode([*self._open, token_id])
        return "" if text.endswith(_BROKEN) else text
