"""The GPU suite's results, as a page of Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks.gpu.cases import BEST_PYTHON_PEER, COPY, EXP_FLOOR, NOT_FOR_PYTHON, OURS, TUNED, TUNED_GOAL, Case
from scanfold.schedules.costs import spell_bytes, spell_seconds

Json = Mapping[str, Any]
_HEADINGS = ("Work", "scanfold", "Bandwidth", "Of a copy", "Peers, and scanfold's speed beside each", "Goals")


def ratios(row: Json, tuning: Json) -> dict[str, float]:
    """Each other time over scanfold's untuned one."""
    seconds = dict(row["seconds"])
    found = {name: time / seconds[OURS] for name, time in seconds.items() if name != OURS}
    callable_peers = [ratio for name, ratio in found.items() if name not in (COPY, EXP_FLOOR, *NOT_FOR_PYTHON)]
    found |= {BEST_PYTHON_PEER: min(callable_peers)} if callable_peers else {}
    default = [trial["seconds"] for trial in tuning.get("trials", ()) if trial["schedule"] == tuning["default"]]
    return found | ({TUNED: tuning["seconds"] / default[0]} if any(default) else {})


def _goals(case: Case, found: Mapping[str, float]) -> Iterator[str]:
    for name, least in (case.goals | {TUNED: TUNED_GOAL}).items():
        if name not in found:
            yield f"{name}: not measured"
        else:
            yield f"{name}: {found[name]:.2f}x {'meets' if found[name] >= least else 'MISSES'} {least:.2f}x"


def _cells(case: Case, row: Json, tuning: Json) -> list[str]:
    if "error" in row:
        return [case.name, "FAILED", "", "", row["error"].strip().partition("\n")[0], ""]
    seconds, found = row["seconds"], ratios(row, tuning)
    peers = [f"{name} {spell_seconds(seconds[name])} ({found[name]:.2f}x)" for name in row["differences"]]
    peers += [f"{name} {note}" for name, note in row["notes"].items()]
    rejected = sum(bool(trial["problem"]) for trial in tuning.get("trials", ()))
    goals = [*_goals(case, found), *["tuning FAILED"] * ("error" in tuning)]
    goals += [f"the tuner REJECTED {rejected} schedules"] * bool(rejected)
    verdict = "; ".join(goals) if row["agrees"] else "WRONG: it agrees with no peer"
    speed = f"{spell_bytes(row['bytes'] / seconds[OURS])}/s"
    return [case.name, spell_seconds(seconds[OURS]), speed, f"{found[COPY]:.0%}", "; ".join(peers), verdict]


def page(heading: str, done: Mapping[str, Json], checks: Sequence[str], cases: Sequence[Case]) -> str:
    lines = [f"# {heading}", ""]
    for name in (name for name in checks if name in done):
        lines.append(
            f"- {name}: {'FAILED: ' + done[name]['error'] if 'error' in done[name] else done[name]['summary']}"
        )
    rows = [_cells(case, done[case.name], done.get(case.tuning_name, {})) for case in cases if case.name in done]
    for cells in [[], _HEADINGS, ["---"] * len(_HEADINGS), *rows] if rows else []:
        lines.append(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |" if cells else "")
    return "\n".join(lines) + "\n"
