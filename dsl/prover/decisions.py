"""Settles a question with the methods that suit it, giving each a turn that grows until the budget ends."""

from collections.abc import Callable, Sequence
from functools import cache

from scanfold.dsl.prover.budget import Budget, OutOfReach, OutOfTime
from scanfold.dsl.prover.cases import Cases
from scanfold.dsl.prover.formulas import by_arithmetic, by_bits
from scanfold.dsl.prover.points import Sampler
from scanfold.dsl.prover.questions import LATE, PROVED, UNKNOWN, Answer, Question
from scanfold.dsl.prover.ranges import without_needless_wrapping
from scanfold.dsl.prover.terms import BITWISE, PIECEWISE_LINEAR, TRUE, Term
from scanfold.dsl.prover.thresholds import by_thresholds
from scanfold.dsl.prover.valuations import by_valuations

Method = Callable[[Question, Budget], Answer]
_FIRST_TURN, _GROWTH = 0.5, 5


def _is_linear(term: Term) -> bool:
    if term.op in ("mul", "floordiv"):
        return term.args[1].op == "number"
    return term.op in PIECEWISE_LINEAR or term.op in BITWISE or term.op == "mod"


def _sampling(count: int) -> Method:
    """It goes on from where its last turn ended, and takes a small share: it can only refute."""
    samplers = cache(Sampler)

    def method(question: Question, budget: Budget) -> Answer:
        sampler = samplers(question)
        point = sampler.search(count - sampler.tried, budget.part(budget.left / 4))
        return UNKNOWN if point is None else Answer("refuted", point)

    return method


def _methods(question: Question) -> list[Method]:
    ops = [term.op for term in question.terms]
    bounded = all(variable.sort != "whole" or variable.value.limits for variable in question.variables)
    solving: list[Method] = [by_arithmetic]
    if "max" in ops:
        solving.insert(0 if ops.count("max") > 12 else 1, by_thresholds)
    if "gcd" in ops:
        solving.insert(0, by_valuations)
    if BITWISE.intersection(ops) or (bounded and "mod" in ops):
        solving.insert(0, by_bits)
    linear = all(map(_is_linear, question.terms)) and {"max", "where", "less", "mod", *BITWISE}.intersection(ops)
    if linear or (ops.count("max") > 12 and not {"exp", "log", "inverse"}.intersection(ops)):
        return [_sampling(4), *solving, Cases(), _sampling(1500)]
    return [_sampling(4), Cases(), *solving, _sampling(1500)]


def decide(questions: Sequence[Question], budget: Budget) -> list[Answer]:
    """An answer for each. It stops at the first refutation, and a hard question does not keep it from a later one."""
    answers = [PROVED if question.goal is TRUE else LATE for question in questions]
    waiting: dict[int, list[Method]] = {at: [] for at, answer in enumerate(answers) if answer is LATE}
    questions, turn = list(questions), _FIRST_TURN
    while waiting and budget.left > 0:
        for at in list(waiting):
            if budget.left <= 0:
                break
            if not waiting[at]:
                questions[at] = without_needless_wrapping(questions[at])
                waiting[at] = _methods(questions[at])
            answers[at] = _take_turns(questions[at], waiting[at], budget, turn)
            if answers[at].status == "refuted":
                return answers
            if answers[at] is not LATE:
                del waiting[at]
        turn *= _GROWTH
    return answers


def _take_turns(question: Question, methods: list[Method], budget: Budget, turn: float) -> Answer:
    """Removes from `methods` those that have done all they can."""
    for method in list(methods):
        try:
            budget.check()
            answer = method(question, budget.part(turn))
        except OutOfTime:
            answer = LATE
        except (OutOfReach, RecursionError):
            answer = UNKNOWN
        if answer.status in ("proved", "refuted"):
            return answer
        if answer is UNKNOWN:
            methods.remove(method)
    return LATE if methods else UNKNOWN


def is_proved(questions: Sequence[Question], budget: Budget) -> bool:
    return all(answer is PROVED for answer in decide(questions, budget))
