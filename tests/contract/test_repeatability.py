"""The same call gives the same bits, and a new length does not compile anew."""

import json
import os
import subprocess
import sys

BITS = """
import hashlib, json, sys, numpy as np, scanfold as sf
x = np.sin(np.arange(3_000_000)).astype(np.float32)
print(json.dumps(sorted({hashlib.sha1(sf.ops.cumsum(x)).hexdigest() for _ in range(25)})))
"""
LENGTHS = """
import json, sys, numpy as np, scanfold as sf
from scanfold.runtime import dispatch
load, loaded = dispatch.load, set()
dispatch.load = lambda solution: loaded.add(solution.digest) or load(solution)
for length in np.linspace(1000, 9000, 200).astype(int):
    assert sf.ops.cumsum(np.ones((4, length), np.float32))[-1, -1] == length
print(json.dumps({"kernels": len(loaded), "compiler": sorted({"tvm", "sympy", "z3"} & set(sys.modules))}))
"""


def in_a_new_process(script, **environment):
    command = [sys.executable, "-c", script]
    return json.loads(subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


def test_fifty_runs_in_two_processes_give_one_hash():
    assert len({*in_a_new_process(BITS), *in_a_new_process(BITS)}) == 1


def test_200_lengths_take_a_handful_of_compiles_and_none_in_a_second_process():
    assert 1 <= in_a_new_process(LENGTHS)["kernels"] <= 5
    assert in_a_new_process(LENGTHS)["compiler"] == []
