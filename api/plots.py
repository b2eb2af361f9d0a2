"""Draws a tuning report."""

from pathlib import Path

from scanfold.dsl.errors import ArgumentError, ToolchainError
from scanfold.schedules.tuner import Report

MAX_BARS = 30


def check(path: Path) -> None:
    """Raises what `plot` would, so that a mistake shows before the budget is spent."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ToolchainError("a plot needs matplotlib. Install it with: pip install 'scanfold[plot]'") from None
    if path.suffix.lower().lstrip(".") not in FigureCanvasBase.get_supported_filetypes():
        raise ArgumentError(f"cannot tell the format of the plot {path}. End its name in .png, .svg or .pdf")


def plot(report: Report, path: Path) -> None:
    """One bar for each schedule, against the limit. Estimates are hatched or hollow, and labelled as such."""
    check(path)
    from matplotlib.figure import Figure

    passed = [trial for trial in report.trials if not trial.problem]
    shown = [trial for rank, trial in enumerate(passed) if rank < MAX_BARS or trial.schedule == report.default]
    scale, unit = (1e3, "ms") if report.seconds >= 1e-3 else (1e6, "us")
    labels = [f"{trial.schedule!r}{' (default)' * (trial.schedule == report.default)}" for trial in shown]
    times = [(trial.seconds or trial.estimate) * scale for trial in shown]
    figure = Figure(figsize=(7 + 0.06 * max(map(len, labels)), 2 + 0.25 * len(shown)), layout="constrained")
    axes = figure.subplots()
    if report.measured:
        axes.barh(labels, times, color="#4c78a8", label="measured")
        estimates = [trial.estimate * scale for trial in shown]
        axes.plot(estimates, labels, "o", color="black", fillstyle="none", label="cost model (estimate)")
    else:
        axes.barh(labels, times, color="#c7d6e8", hatch="//", label="cost model (estimate)")
    axes.axvline(report.contest.limit * scale, color="#d62728", linestyle="--", label="limit (estimate)")
    if report.copy_seconds:
        axes.axvline(report.copy_seconds * scale, color="#2ca02c", label="a plain copy (measured)")
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8)
    axes.set_xlabel(f"{'time' if report.measured else 'estimated time'} of a call ({unit})")
    figure.suptitle(report.title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    except OSError as error:
        raise ArgumentError(f"cannot write the plot {path}: {error.strerror}") from None
