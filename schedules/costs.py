"""The cost model's view of a whole program at its true sizes, and how its figures are written."""

from collections.abc import Sequence

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Input, Program, walk
from scanfold.schedules.choice import Choices, backend
from scanfold.schedules.launches import Sizes, volume
from scanfold.schedules.steps import Estimate, Schedule, Solution


class Costs:
    """`choices` knows sizes only by their bucket, which may be twice the truth. `solution` is any of its own."""

    def __init__(self, choices: Choices, solution: Solution, sizes: Sizes) -> None:
        self.choices, self.model, target = choices, backend(choices.target), choices.target
        self.sizes, rounded = solution.all_sizes(sizes), solution.all_sizes(choices.sizes)
        self._others = [
            self.model.estimate(launch, self.sizes, choices.ranking(launch, rounded)[0][0], target)
            for launch in choices.launches
            if launch is not choices.main
        ]

    def __call__(self, schedule: Schedule, **known: object) -> Estimate:
        """With this schedule for the main launch. `known` is passed on to the back end's model."""
        assert self.choices.main is not None
        main = self.model.estimate(self.choices.main, self.sizes, schedule, self.choices.target, **known)
        return _in_sequence([main, *self._others])


def _in_sequence(parts: Sequence[Estimate]) -> Estimate:
    return Estimate(
        sum(part.seconds for part in parts),
        sum(part.limit for part in parts),
        max(parts, key=lambda part: part.seconds).bound,
        sum(part.bytes_moved for part in parts),
        max(part.merge_depth for part in parts),
    )


def traffic(program: Program, sizes: Sizes) -> int:
    """The bytes of the results, and of the arguments that are read."""
    read = {node.array for node in walk(store.value for store in program.stores) if isinstance(node, Input)}
    moved = (array for array in program.arrays if array.role == "result" or (array.role != "scalar" and array in read))
    return sum(volume(array.axes, sizes) * dtypes.itemsize(array.dtype) for array in moved)


def spell_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def spell_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}"


def spell_sizes(sizes: Sizes) -> str:
    """The compiler's names for batch axes start with an underscore."""
    return ", ".join(f"{'batch' if axis.startswith('_') else axis} = {size:,}" for axis, size in sizes.items())
