"""What becomes of a stream whose worker has gone."""

from enum import Enum, auto

from warmroute.frontend.stream import Stream

# A stream that has made tokens for this long on a worker is not what killed the ones before.
_FORGIVEN_AFTER_S = 60


class Fate(Enum):
    GOES_ON = auto()
    STARTS_OVER = auto()
    # A request that kills workers takes its neighbours along. Alone, it can be told from them.
    GOES_ON_ALONE = auto()
    IS_A_KILLER = auto()
    IS_CUT_SHORT = auto()


def judge(stream: Stream, *, max_moves: int, was_leaving: bool, is_anothers_fault: bool) -> Fate:
    """Counts the loss against the stream, unless it has an alibi. A likelier culprit is good for one."""
    # Workers that share a node die together, and a stream can be sent to each before its death is seen.
    has_alibi = was_leaving or stream.awaits_receipt
    is_excused = is_anothers_fault and not has_alibi and not stream.was_excused
    stream.was_excused |= is_excused
    ran_s = stream.last_output_at - stream.placed_at
    if has_crashed := not (has_alibi or is_excused):
        stream.losses = 1 if ran_s > _FORGIVEN_AFTER_S else stream.losses + 1
    if stream.losses > max_moves:
        return Fate.IS_A_KILLER
    if stream.is_pinned:
        return Fate.IS_CUT_SHORT if stream.taken_tokens else Fate.STARTS_OVER
    stream.is_suspect = ran_s < 0 and (stream.is_suspect or (has_crashed and stream.losses == max_moves))
    return Fate.GOES_ON_ALONE if stream.is_suspect else Fate.GOES_ON
