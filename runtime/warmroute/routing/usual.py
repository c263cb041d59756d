"""What a recent answer was like, on average. It sets how the router weighs one kind of wait against another."""

_RECENT_ANSWERS = 128
# A per cent more time to the first token is taken to be this much worse than a per cent more time to the last.
_FIRST_TOKEN_BIAS = 1.25
_MAX_FIRST_TOKEN_WEIGHT = 200


class UsualAnswer:
    def __init__(self) -> None:
        # A guess at a chat, which counts as one answer.
        self.output_tokens = 256.0
        self._first_token_s = 0.1
        self.latency_s = 2.0
        self._answers = 1
        self._weigh()

    def add(self, output_tokens: int, *, first_token_s: float, latency_s: float) -> None:
        self._answers = min(self._answers + 1, _RECENT_ANSWERS)
        self.output_tokens += (output_tokens - self.output_tokens) / self._answers
        self._first_token_s += (first_token_s - self._first_token_s) / self._answers
        self.latency_s += (latency_s - self.latency_s) / self._answers
        self._weigh()

    def _weigh(self) -> None:
        """Sets how many seconds later in an answer one second before its first token is worth."""
        weight = _FIRST_TOKEN_BIAS * self.latency_s / max(self._first_token_s, 1e-6)
        self.first_token_weight = min(_MAX_FIRST_TOKEN_WEIGHT, weight)
