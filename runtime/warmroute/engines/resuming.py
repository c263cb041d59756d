"""What keeps another worker from going on with an answer under the same rules.

A stream that moves comes to its next engine as a longer prompt. Most of sampling cannot tell the difference:
`repetition_penalty`, for one, counts the prompt and the answer alike. These are the parts that can.
"""

from warmroute.protocol.requests import Sampling


def reads_own_answer(sampling: Sampling) -> bool:
    """Whether a rule looks at the answer so far, and not at the prompt."""
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.bad_words or sampling.has_thinking_budget
    )


def is_seeded(sampling: Sampling) -> bool:
    """Whether a seed decides the answer. An engine may start its random numbers afresh for each request."""
    return sampling.seed is not None and sampling.temperature != 0
