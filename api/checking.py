"""`scanfold check`: a verdict on every operator of a spec, wherever it is declared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from scanfold import shapes
from scanfold.dsl.errors import ProofError, ScanfoldError
from scanfold.kernels import Kernel
from scanfold.loading import Declared
from scanfold.operators import Operator
from scanfold.recurrences import Recurrence


@dataclass(frozen=True)
class Verdict:
    """`status` is a proof's, or "error" for a mistake in the declaration."""

    name: str
    status: str
    message: str
    commutative: bool | None = None
    counterexample: str | None = None


def check(declared: Mapping[str, Declared]) -> list[Verdict]:
    operators = {label: item for label, item in declared.items() if not isinstance(item, Kernel)}
    verdicts = [_verdict(label, item) for label, item in operators.items()]
    seen = {(item.__name__, verdict.status) for item, verdict in zip(operators.values(), verdicts, strict=True)}
    fields = (item.declaration.declared for item in operators.values() if isinstance(item, Operator))
    integers = dict.fromkeys("int64" if kind == "int" else kind for kinds in fields for kind in kinds if "int" in kind)
    for label, item in declared.items():
        for verdict in _held_by(label, item, list(integers)) if isinstance(item, Kernel) else ():
            if (verdict.name, verdict.status) not in seen and all(verdict.message != v.message for v in verdicts):
                verdicts.append(verdict)
    return verdicts


def _verdict(label: str, item: Operator | Recurrence) -> Verdict:
    try:
        proof = item.check()
    except ScanfoldError as error:  # The others are still worth checking.
        return Verdict(label, "error", f"{type(error).__name__}: {error}")
    example = None if proof.counterexample is None else str(proof.counterexample)
    return Verdict(label, proof.status, str(proof), proof.commutative, example)


def _held_by(label: str, kernel: Kernel, integers: list[str]) -> list[Verdict]:
    """`integers` are the types of the spec's integer fields. A kernel may be meant for one of those alone."""
    on_floats = list(_traced(label, kernel, "float32"))
    for dtype in integers if any(verdict.status != "proved" for verdict in on_floats) else ():
        on_integers = list(_traced(label, kernel, dtype))
        if on_integers and all(verdict.status == "proved" for verdict in on_integers):
            return on_integers
    return on_floats


def _traced(label: str, kernel: Kernel, dtype: str) -> Iterator[Verdict]:
    """Those of a trace on small arrays. A kernel that needs more to be traced shows its mistakes when it is called."""
    spec = kernel.spec
    axes = shapes.usual_axes(spec, {name: found.default for name, found in spec.parameters.parameters.items()})
    try:
        shape = ",".join(f"{axis}=2" for axis in axes if axis != "...")
        program = spec.problem(shapes.arguments(spec, shape, dtype)).program
    except ProofError as error:
        yield Verdict(label, "unknown" if str(error).startswith("it is unknown") else "refuted", str(error))
    except ScanfoldError:
        return
    else:
        for name, status, commutative in program.proofs:
            found = "proved associative" if status == "proved" else "assumed to be associative, and not proved"
            yield Verdict(name, status, f"`{name}` is {found}", commutative)
