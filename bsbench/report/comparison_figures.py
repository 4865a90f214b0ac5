"""The figures that only a comparison has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import NDArray

from bsbench.report.speedup import Speedup
from bsbench.report.standings import Board, Standing
from bsbench.report.style import (
    MARKERS,
    Palette,
    add_legend,
    line_styles,
    log_axis,
    new_figure,
    plain,
)
from bsbench.report.wording import overall_speedups

BOUND_MARKERS = {"over": ">", "under": "<"}


def speedups(boards: Sequence[Board], colours: Palette) -> Figure:
    names = [each.name for each in boards[0].rivals]
    rows: dict[str, list[Any]] = {
        board.name: [(each.in_steps, each.in_seconds) for each in board.rivals] for board in boards
    }
    if len(boards) > 1:
        rows["geometric mean"] = [overall_speedups(boards, n) for n in range(len(names))]
    figure, panels = new_figure(f"Speed-up over {boards[0].baseline.name}", 2)
    figure.set_figheight(1.5 + len(rows) * (0.2 + 0.11 * len(names)))
    ends = [0.5, 2.0]
    for unit, axes in enumerate(panels):
        for row, measured in enumerate(rows.values()):
            for place, (name, pair) in enumerate(zip(names, measured, strict=True)):
                if pair and pair[unit]:
                    height = row + 0.7 * ((place + 0.5) / len(names) - 0.5)
                    _draw_speedup(axes, pair[unit], height, colours[name])
                    ends += pair[unit].interval
    for axes, cost in zip(panels, ["gradient evaluations", "seconds"], strict=True):
        axes.axvline(1, color="0.3", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.2g}×"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlim=(min(ends) / 1.2, max(ends) * 1.2), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(f"in {cost}")
        axes.set_yticks(range(len(rows)), [plain(row, 24) * (axes is panels[0]) for row in rows])
        axes.grid(False, axis="y")
        for row in range(1, len(rows), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    add_legend(figure, [Line2D([], [], color=colours[name], marker="o") for name in names], names)
    return figure


def _draw_speedup(axes: Axes, speedup: Speedup, height: float, colour: str) -> None:
    axes.plot(speedup.interval, [height, height], color=colour)
    axes.plot(speedup.value, height, BOUND_MARKERS.get(speedup.bound, "o"), color=colour, ms=5)


def rates(board: Board, colours: Palette) -> Figure:
    figure, [axes] = new_figure(f"{board.name}: the trials")
    tuned = [each for each in board.standings if each.entry.rate and each.trials]
    edge, lines = _fit_scores(axes, board, tuned), []
    for each, style in _styled(tuned, colours):
        entry, shown = each.entry, _shown(board, each)
        points = [trial.settings for trial in entry.trials]
        tried = np.array([point[entry.rate or ""] for point in points])
        is_plain = np.array([all(p[k] == points[0][k] for k in entry.lists) for p in points])
        on_line = [n for n in np.argsort(tried) if is_plain[n]]
        lines += axes.plot(tried[on_line], shown[on_line], **style)
        marks = {"marker": style["marker"], "color": style["color"], "linestyle": "", "ms": 4}
        axes.plot(tried[~is_plain], shown[~is_plain], markerfacecolor="white", **marks)
        low, high = axes.get_ylim()
        outside = tried[~((low <= shown) & (shown <= high))]
        axes.plot(outside, np.full(len(outside), edge), clip_on=False, in_layout=False, **marks)
        if entry.chosen:
            place = points.index(entry.chosen)
            axes.plot(tried[place], shown[place], "o", ms=11, mfc="none", color=style["color"])
    axes.set(xscale="log", xlabel="learning rate")
    labels = [each.name + " (max_lr)" * (each.entry.rate == "max_lr") for each in tuned]
    add_legend(figure, lines, labels)
    return figure


def best_so_far(board: Board, colours: Palette) -> Figure:
    figure, [axes] = new_figure(f"{board.name}: the best trial so far")
    tuned, lines = [each for each in board.standings if each.trials], []
    _fit_scores(axes, board, tuned)
    for each, style in _styled(tuned, colours):
        best = _unit(board) * np.minimum.accumulate(board.scores(each.trials))
        lines += axes.plot(np.arange(len(best)) + 1, best, **style)
    axes.set_xlabel("trials")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, lines, [each.name for each in tuned])
    return figure


def _styled(standings: list[Standing], colours: Palette) -> list[tuple[Standing, dict[str, Any]]]:
    styles = line_styles([each.name for each in standings], colours)
    return [
        (each, style | {"marker": MARKERS[number % len(MARKERS)], "ms": 4})
        for number, (each, style) in enumerate(zip(standings, styles, strict=True))
    ]


def _unit(board: Board) -> float:
    """Times this, a tuning score is as tables show it."""
    assert board.task
    return 1 if board.contest.tune_on == "loss" else -board.task.sign * board.task.scale


def _shown(board: Board, standing: Standing) -> NDArray:
    return _unit(board) * np.array(board.scores(standing.trials))


def _fit_scores(axes: Axes, board: Board, standings: list[Standing]) -> float:
    """Without the worst trials, which would flatten the rest. Returns the worse end."""
    scores = [np.array(board.scores(each.trials)) for each in standings]
    scores = [each[np.isfinite(each)] for each in scores if np.isfinite(each).any()] or [np.ones(1)]
    best = min(map(np.min, scores))
    worst = max(np.quantile(np.concatenate(scores), 0.8, method="lower"), *map(np.min, scores))
    room = worst - best or abs(best) / 10 or 1
    ends = np.array([best - 0.08 * room, worst + 0.15 * room]) * _unit(board)
    if _unit(board) > 0 and best > 0 and worst > 2 * best:
        ends = np.array([best / (worst / best) ** 0.08, worst * (worst / best) ** 0.15])
        log_axis(axes.yaxis, ends)
    axes.set(ylim=sorted(ends), ylabel=plain(f"validation {board.score_name}"))
    return float(ends[1])
