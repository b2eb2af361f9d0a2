"""The benchmark's table and chart."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.cpu.measuring import Result

HEADER = (
    "| Work | Type | Call | scanfold, ms | Fastest peer, ms | Ratio | Over the stream | Target |\n"
    "|---|---|---|---:|---|---:|---:|---|"
)


def line(result: Result) -> str:
    stream = f"{result.ours / result.stream:.2f}" if result.stream else ""
    tuned = f"; {result.ours / result.tuned:.2f} of tuned" if result.tuned else ""
    target = f"{result.target:g}x {'met' if result.met else '**missed**'}{tuned}"
    times = f"{result.ours * 1e3:.3g} | {result.peer} {result.theirs * 1e3:.3g}"
    return f"| {result.label} | {result.dtype} | {result.call} | {times} | {result.ratio:.2f} | {stream} | {target} |"


def summary(results: Sequence[Result]) -> str:
    headline = [result.ratio for result in results if result.target > 1]
    text = f"{sum(result.met for result in results)} of {len(results)} rows meet their target."
    if headline:
        text += f" The geometric mean of the {len(headline)} with a target above 1x is {geometric_mean(headline):.2f}x."
    return text


def chart(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.19 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result.label}, {result.dtype}, {result.call}" for result in results]
    colours = ["#2b6cb0" if result.met else "#dd6b20" for result in results]
    bars = axes.barh(labels, [result.ratio - 1 for result in results], left=1, color=colours)
    axes.bar_label(bars, [f"{result.ratio:.1f}" for result in results], fontsize=7, padding=2)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(labelsize=7)
    axes.set(xlabel="Speed over the fastest peer (orange: below its target)", ylim=(len(results), -1))
    axes.set_title(title, fontsize=9)
    figure.savefig(path, dpi=110)
