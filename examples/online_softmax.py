"""Softmax from one associative merge of a running maximum and a sum of exponentials.

python examples/online_softmax.py
scanfold check examples/online_softmax.py
scanfold tune examples/online_softmax.py:softmax --shape rows=4096,n=1024
scanfold emit examples/online_softmax.py:softmax --shape rows=4096,n=1024 --target sm_90 -o build/softmax
"""

import numpy as np

import scanfold as sf


@sf.operator(identity=(-sf.inf, 0))
def online(left, right):  # left is the earlier state
    (m1, d1), (m2, d2) = left, right
    m = sf.maximum(m1, m2)
    return m, d1 * sf.exp(m1 - m) + d2 * sf.exp(m2 - m)


@sf.kernel("... n -> ... n")
def softmax(x):
    m, d = online.reduce((x, 1), over="n")
    return sf.exp(x - m) / d


def main():
    print(online.check(), end="\n\n")
    scores = np.array([1000, 1001, 1002, -np.inf], np.float32)
    print(f"softmax({scores}) = {softmax(scores)}", end="\n\n")
    x = np.random.default_rng(0).normal(size=(4096, 1024)).astype(np.float32)
    print(softmax.verify(x))


if __name__ == "__main__":
    main()
