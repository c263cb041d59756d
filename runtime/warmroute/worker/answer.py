"""Makes one stream's deltas of an engine's tokens: text, scores, reasoning and tool calls."""

from collections.abc import Collection, Sequence

from warmroute.engines.engine import AnswerParser, EngineOutput
from warmroute.protocol.deltas import Delta, Details, FinishReason, Score, Scores
from warmroute.protocol.requests import TokenRequest
from warmroute.text.scores import ScoreLabeller
from warmroute.text.stage import TextStage
from warmroute.text.tokenizer import Tokenizer

_NO_DETAILS = Details()


class Answer:
    def __init__(
        self,
        stream_id: int,
        request: TokenRequest,
        tokenizer: Tokenizer,
        eos_token_ids: Collection[int],
        parser: AnswerParser | None,
        opening: Details,
    ) -> None:
        """`opening` goes with the first token, so that a stream that moves before then does not have it twice."""
        self._stream_id = stream_id
        self._request = request
        self._tokenizer = tokenizer
        self._stage = TextStage(tokenizer, request, eos_token_ids)
        self._parser = parser
        self._labeller = ScoreLabeller(tokenizer) if request.scoring else None
        self._opening: Details | None = opening
        self._is_counted = False

    def replay(self, token_ids: Sequence[int]) -> None:
        """The client has these already. They restore what was held back: half a character, stop string or call."""
        self._read(token_ids, None, Details())
        if self._labeller:
            for token_id in token_ids:
                self._labeller.skip(token_id)

    def add_prompt_scores(self, prompt_scores: Sequence[Scores]) -> None:
        """It can take seconds."""
        if self._opening:
            label = ScoreLabeller(self._tokenizer).label
            first = [Score(self._request.token_ids[0], None)]
            self._opening.prompt_scores = [label(scores) for scores in (first, *prompt_scores)]

    def add(self, output: EngineOutput) -> Delta:
        details = Details()
        if self._opening and (output.token_ids or output.finish_reason):
            details, self._opening = self._opening, None
        token_ids, text = self._read(output.token_ids, output.finish_reason, details)
        if self._labeller:
            details.scores = [self._labeller.label(scores) for scores in output.scores[: len(token_ids)]]
        if reason := self._stage.finish_reason:
            details.stop_reason = self._stage.stop_reason
            reason = self._parser.finish_reason(reason) if self._parser else reason
        cached_tokens = None if self._is_counted else output.cached_tokens
        self._is_counted = self._is_counted or cached_tokens is not None
        return Delta(
            self._stream_id, token_ids, text, reason, cached_tokens, None if details == _NO_DETAILS else details
        )

    def _read(self, token_ids: Sequence[int], ending: FinishReason | None, details: Details) -> tuple[list[int], str]:
        stage, parser = self._stage, self._parser
        if parser is None:
            kept, text = stage.add(token_ids)
            return kept, text + stage.finish(ending) if ending else text
        # One token at a time, so that what the parser says does not depend on how the engine grouped them.
        kept, text = [], ""
        for token_id in token_ids:
            if not stage.finish_reason:
                kept.append(token_id)
                text += parser.add(*stage.add([token_id]), stage.finish_reason, details)
        if ending and not stage.finish_reason:
            text += parser.add([], stage.finish(ending), ending, details)
        return kept, text
