"""Whatever the prover says is proved of a mutated operator, exact evaluation agrees."""

import math
import random
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from support import corpus
from support.exact import Undefined, evaluate

from scanfold.dsl.ir import Const, Map, Operand, apply, const, substitute, walk
from scanfold.dsl.merges import guarded
from scanfold.dsl.prover.budget import Budget
from scanfold.dsl.prover.questions import PROVED
from scanfold.dsl.prover.verdicts import commutes, judge

FAMILIES = [("add", "sub", "mul", "maximum", "minimum"), ("lt", "le", "eq", "ne"), ("and", "or", "xor")]
VALUES = [0, 0, 0, 1, 1, 2, 3, -1, -2, 100, 127, -128, 255, Fraction(1, 2), Fraction(-3, 2)]


def mutated(node, claim, choose):
    if isinstance(node, Operand):
        return choose([other for other in (*claim.left, *claim.right) if other.dtype == node.dtype])
    if isinstance(node, Const):
        return const(choose([0, 1, -1, node.value + 1]), node.dtype)
    siblings = [name for family in FAMILIES if node.primitive in family for name in family]
    options = [apply(name, *node.args) for name in siblings] + [arg for arg in node.args if arg.dtype == node.dtype]
    return choose([*options, node.rebuild((*node.args[:-2], *node.args[-2:][::-1]))])


def mutant(claim, generator):
    """One node changed, in the merge or in the invariant; half lose the identity, which would refute most."""
    roots = [*claim.results, *([claim.invariant] if claim.invariant else [])]
    node = generator.choice(list(walk(roots)))
    new = mutated(node, claim, generator.choice)
    identity = generator.choice([None, claim.identity])
    if claim.invariant and isinstance(node, Map | Const) and node not in walk(claim.results):
        return replace(claim, invariant=substitute([claim.invariant], {node: new})[0], identity=identity)
    return replace(claim, results=substitute(claim.results, {node: new}), identity=identity)


def contradiction(claim, commutative, generator):
    results = guarded(claim.results)

    def run(roots, left, right):
        values = dict(zip((*claim.left, *claim.right), (*left, *right), strict=True))
        return [evaluate(root, values, bool(claim.wrapping)) for root in roots]

    def valid(state):
        return claim.invariant is None or run([claim.invariant], state, state)[0]

    def draw(dtype, values):
        value = generator.choice(values)
        if dtype in ("bool", "float64"):
            return value > 0 if dtype == "bool" else Fraction(value)
        return int(np.array(int(value)).astype(dtype))

    def differ(first, second):
        return any(x != y and not abs(x - y) < Fraction(1, 10**100) for x, y in zip(first, second, strict=True))

    def triples():
        """Each batch is drawn from a few values, so that ties are common."""
        for size in (2, 2, 2, 3, 3, 4, 6, len(VALUES)):
            values = generator.sample(VALUES, size)
            states = list(filter(valid, ([draw(dtype, values) for dtype in claim.types] for _ in range(30))))
            yield from (generator.choices(states, k=3) for _ in range(10 if states else 0))

    for a, b, c in triples():
        try:
            ab = run(results, a, b)
            broken = {
                "invariant": not valid(ab),
                "associativity": differ(run(results, ab, c), run(results, a, run(results, b, c))),
                "commutativity": commutative and differ(ab, run(results, b, a)),
            }
            if claim.identity:
                identity = [
                    x if math.isinf(x) or t != "float64" else Fraction(x)
                    for x, t in zip(claim.identity, claim.types, strict=True)
                ]
                broken["identity"] = differ(run(results, identity, a), a) or differ(run(results, a, identity), a)
        except Undefined:
            broken = {"defined": True}
        if any(broken.values()):
            return broken, a, b, c
    return None


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_no_proof_of_a_mutant_is_contradicted(seed):
    generator, verdicts = random.Random(seed), Counter()
    for name, operator in (corpus.ASSOCIATIVE | corpus.BROKEN).items():
        for _ in range(4):
            claim = mutant(operator.declaration.claim(), generator)
            verdict = judge(claim, Budget(1))
            verdicts[verdict.answer.status] += 1
            if verdict.answer is PROVED:
                assert contradiction(claim, commutes(verdict.laws, Budget(1)), generator) is None, name
    assert verdicts["proved"] >= 30 and verdicts["refuted"] >= 100, verdicts


@pytest.mark.parametrize("name", ["average", "signed_saturating", "argmax_with_averaged_ties", "unguarded_mean"])
def test_the_search_for_a_contradiction_finds_one_in_a_broken_operator(name):
    claim = corpus.BROKEN[name].declaration.claim()
    if name == "signed_saturating":
        limits = {node: const(node.value // 256, node.dtype) for node in walk(claim.results) if isinstance(node, Const)}
        claim = replace(claim, results=substitute(claim.results, limits))
    assert contradiction(claim, False, random.Random(0)) is not None
