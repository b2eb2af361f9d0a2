"""What holds for every ready-made operation."""

import ast
import doctest
import importlib
import pkgutil
from pathlib import Path

import pytest

import scanfold as sf

MODULES = [importlib.import_module(f"scanfold.ops.{found.name}") for found in pkgutil.iter_modules(sf.ops.__path__)]


@pytest.mark.parametrize("name", sf.ops.__all__)
def test_each_is_a_plain_documented_kernel(name):
    operation = getattr(sf.ops, name)
    assert type(operation) is sf.Kernel
    assert operation.__name__ == name and operation.__doc__


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_each_uses_the_public_language_alone(module):
    nodes = list(ast.walk(ast.parse(Path(module.__file__).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in imported if not name.startswith("scanfold.ops.")} <= {"math", "scanfold", "typing"}


def test_every_operator_is_proved_and_not_assumed():
    operators = {item for module in MODULES for item in vars(module).values() if isinstance(item, sf.Operator)}
    assert {operator.check().status for operator in operators} == {"proved"}


@pytest.mark.slow
def test_the_examples_in_docstrings_run():
    results = [doctest.testmod(module) for module in MODULES]
    assert sum(result.attempted for result in results) and not any(result.failed for result in results)
