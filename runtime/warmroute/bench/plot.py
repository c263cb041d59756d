"""Draws results: curves over the load where there are several speeds, else a bar for each policy."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from warmroute.bench.results import Result

_Panel = tuple[str, Callable[[Result], float]]
_PANELS: list[_Panel] = [
    ("Mean latency (s)", lambda result: result.latency_s.mean),
    ("p90 time to first token (s)", lambda result: result.ttft_s.p90),
    ("Hit rate (%)", lambda result: 100 * result.hit_rate),
]
_SEARCH_PANELS: dict[str, _Panel] = {
    "load": ("Requests a second within the target", lambda result: result.requests_per_s * bool(result.meets_target)),
    "workers": ("Workers needed", lambda result: result.workers if result.meets_target else float("nan")),
}


class _SomeTicks(LogFormatter):
    """Labels the ticks that matplotlib would, as plain numbers."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def draw(results: Sequence[Result], path: Path, *, title: str, search: str | None) -> None:
    panels = [_SEARCH_PANELS[search], *_PANELS[1:]] if search else _PANELS
    policies = list(dict.fromkeys(result.policy for result in results))
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, (name, read) in enumerate(panels):
        axes = figure.add_subplot(1, len(panels), number + 1, title=name)
        if len(results) == len(policies):
            bars = axes.barh(
                policies, [read(result) for result in results], color=[f"C{n}" for n in range(len(policies))]
            )
            axes.bar_label(bars, fmt="%.3g", padding=2)
            axes.margins(x=0.15)
            axes.invert_yaxis()
            continue
        for policy in policies:
            own = [result for result in results if result.policy == policy]
            axes.plot([r.requests_per_s for r in own], [read(r) for r in own], marker="o", markersize=4, label=policy)
        axes.set_xlabel("Requests a second")
        axes.grid(alpha=0.3, which="both")
        if name.endswith("(s)"):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(_SomeTicks(minor_thresholds=(2, 0.5)))
        if not number:
            axes.legend()
    figure.savefig(path, dpi=100)
