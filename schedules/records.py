"""Tuning records."""

from scanfold.schedules.choice import Choices
from scanfold.schedules.steps import Schedule


def best(choices: Choices) -> Schedule | None:
    """The stored best schedule for this program, target and bucket of sizes."""
    return None
