"""What a worker says of its own start, and the words in which that is shown."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

START_PATH = "/internal/v1/start"

# docs/starting.md says what each covers.
StartPhase = Literal["node", "image", "init", "download", "load", "compile", "warm-up"]
START_PHASES: tuple[StartPhase, ...] = get_args(StartPhase)
# Years, and yet little enough to add to a date.
_Seconds = Annotated[float, Meta(ge=0, le=1e8)]


class Download(Struct, frozen=True):
    """How much of a model's weights has arrived."""

    done_bytes: int
    # None if the hub's client has left no list of the files.
    total_bytes: int | None = None

    @property
    def percent(self) -> int | None:
        return min(100, max(0, 100 * self.done_bytes // self.total_bytes)) if self.total_bytes else None

    def __str__(self) -> str:
        unit, size = ("GB", 1e9) if max(self.done_bytes, self.total_bytes or 0) >= 1e9 else ("MB", 1e6)
        done = f"{self.done_bytes / size:.1f}"
        return (
            f"{done} of {self.total_bytes / size:.1f} {unit} ({self.percent}%)"
            if self.total_bytes
            else f"{done} {unit}"
        )


class StartReport(Struct, frozen=True):
    """Where a worker's start stands."""

    # None once the worker has started.
    phase: StartPhase | None
    phase_s: _Seconds = 0
    # The time before the present phase. A download interrupts another phase, so the present one can be here too.
    earlier_s: dict[StartPhase, _Seconds] = {}
    # Only during a download.
    download: Download | None = None

    @property
    def seconds(self) -> dict[StartPhase, float]:
        """The time of each phase so far, in their order."""
        present = {self.phase: self.phase_s} if self.phase else {}
        return {
            phase: self.earlier_s.get(phase, 0) + present.get(phase, 0)
            for phase in START_PHASES
            if phase in self.earlier_s or phase in present
        }

    def __str__(self) -> str:
        seconds = self.seconds
        if self.phase is None:
            return f"{sum(seconds.values()):.0f} s: {_listed(seconds)}"
        present = f"{self.phase} for {seconds.pop(self.phase):.0f} s" + (f", {self.download}" if self.download else "")
        return present + (f", after {_listed(seconds)}" if seconds else "")


def _listed(seconds: Mapping[StartPhase, float]) -> str:
    return ", ".join(f"{phase} {time_s:.0f} s" for phase, time_s in seconds.items())
