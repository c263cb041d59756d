"""Reads the phases of vLLM's start from its log, which is all that its processes say before they are ready."""

from warmroute.engines.start_timer import StartTimer
from warmroute.protocol.starts import StartPhase

# The runners for GPUs and for CPUs log the same words. Between the last two comes the run that measures the memory,
# and that run sets off torch.compile. After them come the warm-up of the kernels and the capture of CUDA graphs.
PHASE_WORDS: dict[StartPhase, bytes] = {
    "load": b"Loading model from scratch",
    "compile": b"Model loading took",
    "warm-up": b" KV cache size: ",
}
_OVERLAP_BYTES = max(map(len, PHASE_WORDS.values()))


class PhaseReader:
    """Takes the log in pieces of any size, and tells the timer of each phase."""

    def __init__(self, timer: StartTimer) -> None:
        self._timer = timer
        self._recent = b""

    def read(self, data: bytes) -> None:
        text = self._recent + data
        self._recent = text[-_OVERLAP_BYTES:]
        for phase, words in PHASE_WORDS.items():
            if words in text:
                self._timer.reach(phase)
