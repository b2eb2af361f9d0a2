"""The prover's verdict on an operator, and how it reads. It imports none of the prover, so it loads quickly."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from scanfold.dsl.claims import Claim
from scanfold.dsl.errors import Line
from scanfold.dsl.ir import Leader, walk

TIME_LIMIT = 10.0  # Seconds.
Law = Literal["defined", "invariant", "associativity", "identity"]
Scalar = bool | int | float | complex
Shown = Scalar | tuple[Scalar, ...]  # A state.

_FAILURES: dict[Law | None, str] = {
    "defined": "is not defined for every pair of states",
    "invariant": "does not keep its invariant",
    "associativity": "is not associative",
    "identity": "does not have the identity that it declares",
}
_QUESTIONS: dict[Law | None, str] = {
    "defined": "is defined for every pair of states",
    "invariant": "keeps its invariant",
    "associativity": "is associative",
    "identity": "has the identity that it declares",
}
_WIDTH = 110


def spell(state: Shown, names: tuple[str, ...] = ()) -> str:
    """A state as it would be written. Fields that are only numbered go without their names."""
    if isinstance(state, tuple):
        named = names and not names[0].isdigit()
        labels = [f"{name}=" for name in names] if named else [""] * len(state)
        return f"({', '.join(label + spell(value) for label, value in zip(labels, state, strict=True))})"
    if isinstance(state, complex):
        return f"{spell(state.real)}{'-' if state.imag < 0 else '+'}{spell(abs(state.imag))}j"
    return f"{state + 0.0:.12g}" if isinstance(state, float) else str(state)


@dataclass(frozen=True)
class Counterexample:
    """States a, b and c, or as many as `law` needs, and what each formula gives for them in exact arithmetic."""

    law: Law
    states: tuple[Shown, ...]
    results: tuple[tuple[str, Shown], ...]
    names: tuple[str, ...] = ()
    detail: str = ""

    def __str__(self) -> str:
        given = [f"{name} = {spell(state, self.names)}" for name, state in zip("abc", self.states, strict=False)]
        found = [f"{formula} = {spell(state, self.names)}" for formula, state in self.results]
        text = f"With {', '.join(given)}:   {'   but   '.join(found)}"
        if len(text) > _WIDTH:
            text = "With " + "\n     ".join(given) + "\n     " + "\n but ".join(found)
        detail = "That is outside the invariant." if self.law == "invariant" else self.detail
        return f"{text}\n{detail}".rstrip()


@dataclass(frozen=True)
class Proof:
    """
    commutative:  None where that was not settled.
    law:          the one that is refuted, or open.
    advice:       what to do about an operator that is not proved.
    notes:        what was proved, and what the merge does in floats.
    time_limit:   set if it is why the status is "unknown".
    culprit:      the place, in a walk of the claim's results, of the node whose line is quoted.
    """

    status: Literal["proved", "refuted", "unknown"]
    commutative: bool | None
    leader: Leader | None = None
    counterexample: Counterexample | None = None
    law: Law | None = None
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    time_limit: float | None = None
    culprit: int | None = None
    name: str = "operator"
    line: Line | None = None

    def about(self, claim: Claim) -> Proof:
        """With the name and the line of this claim: operators with the same mathematics share a stored proof."""
        line = None if self.culprit is None else list(walk(claim.results))[self.culprit].line
        own = line and claim.line and line.file == claim.line.file
        return replace(self, name=claim.name, line=line if own else claim.line)

    def __str__(self) -> str:
        if self.status == "proved":
            order = {True: " and commutative", False: ", and not commutative", None: ""}[self.commutative]
            headline = f"`{self.name}` is proved associative{order}"
        elif self.status == "refuted":
            headline = f"`{self.name}` {_FAILURES.get(self.law, 'is refuted')}"
        else:
            headline = f"it is unknown whether `{self.name}` {_QUESTIONS.get(self.law, 'is associative')}"
        quoted = self.line.text if self.line and self.status != "proved" else ""
        parts = [
            f"{headline} ({self.line})" if self.line else headline,
            quoted and f"    {quoted}",
            "\n".join(f"  {line}" for line in str(self.counterexample or "").splitlines()),
            "\n".join(f"  {note}" for note in self.notes),
            *self.advice,
        ]
        return "\n\n".join(part for part in parts if part)
