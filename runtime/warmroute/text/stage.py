"""The text stage: turns any engine's tokens into text, and decides where the answer ends."""

from collections.abc import Collection, Iterable

from warmroute.protocol.deltas import FinishReason
from warmroute.protocol.requests import TokenRequest
from warmroute.text.detokenizer import Detokenizer
from warmroute.text.stops import StopScanner
from warmroute.text.tokenizer import Tokenizer


class TextStage:
    """Its output depends on the tokens alone, not on how they are grouped, so another worker can replay it."""

    def __init__(self, tokenizer: Tokenizer, request: TokenRequest, eos_token_ids: Collection[int]) -> None:
        stopping = self._stopping = request.stopping
        self._stop_ids = {*stopping.stop_token_ids, *(() if stopping.ignore_eos else eos_token_ids)}
        self._own_eos_ids = () if stopping.ignore_eos else eos_token_ids
        self._detokenizer = Detokenizer(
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
        """The tokens that count, which leaves out any past the end, and the text to send."""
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
        text, stop = self._scanner.add(self._detokenizer.add(token_id), may_stop=may_stop)
        if stop or is_stop_token:
            self.stop_reason = stop or self.stop_reason
            return text + self.finish("stop")
        if self._count >= self._stopping.max_tokens:
            return text + self.finish("length")
        return text
