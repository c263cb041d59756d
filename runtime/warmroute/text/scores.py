"""Gives scored tokens their text."""

from collections import deque

from warmroute.protocol.deltas import Score, Scores
from warmroute.text.tokenizer import Tokenizer

# A character has at most four bytes.
_CONTEXT_TOKENS = 4
_BROKEN = "\ufffd"


class ScoreLabeller:
    """As in vLLM, the token that completes a character has it as its text, and those that began it have none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # The tokens of a character that is not yet complete.
        self._open: deque[int] = deque(maxlen=_CONTEXT_TOKENS)

    def label(self, scores: Scores) -> Scores:
        labelled = [Score(score.token_id, score.logprob, score.rank, self._text(score.token_id)) for score in scores]
        self.skip(scores[0].token_id)
        return labelled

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
