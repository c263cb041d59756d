"""What a recent answer was like, on average. It sets how the router weighs one kind of wait against another."""

_RECENT_ANSWERS = 128


class UsualAnswer:
    def __init__(self) -> None:
        # A guess at a chat, which counts as one answer.
        self.output_tokens = 256.0
        self.first_token_s = 0.1
        self.latency_s = 2.0
        self._answers = 1

    def add(self, output_tokens: int, *, first_token_s: float, latency_s: float) -> None:
        self._answers = min(self._answers + 1, _RECENT_ANSWERS)
        self.output_tokens += (output_tokens - self.output_tokens) / self._answers
        self.first_token_s += (first_token_s - self.first_token_s) / self._answers
        self.latency_s += (latency_s - self.latency_s) / self._answers
