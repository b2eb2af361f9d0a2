"""A linear recurrence, and Mamba's selective scan, from the composition of maps h -> a h + b.

python examples/ssm_scan.py
scanfold check examples/ssm_scan.py
scanfold tune examples/ssm_scan.py:recurrence --shape rows=4096,t=4096
scanfold emit examples/ssm_scan.py:selective_scan --shape b=2,d=1536,t=1024,n=16 --target sm_90 -o build/ssm
"""

import numpy as np

import scanfold as sf


@sf.operator(identity=(1, 0))
def affine(left, right):  # left is the earlier map
    (a1, b1), (a2, b2) = left, right
    return a2 * a1, a2 * b1 + b2


@sf.kernel("... t, ... t -> ... t")
def recurrence(a, b):
    _, h = affine.scan((a, b), over="t")
    return h


@sf.kernel("b d t, b d t, d n, b n t, b n t -> b d t")
def selective_scan(u, dt, A, B, C):
    _, h = affine.scan((sf.exp(dt * A), dt * u * B), over="t")  # h has the axes b d n t, and is never stored.
    return sf.sum(h * C, over="n")


def main():
    print(affine.check(), end="\n\n")
    a, b = np.array([[2, 3, 0.5, 4], [1, -1, 2, 5]], np.float32)
    print(f"recurrence({a}, {b}) = {recurrence(a, b)}", end="\n\n")
    rng = np.random.default_rng(0)
    u, B, C = (rng.standard_normal((2, width, 512), np.float32) for width in (64, 16, 16))
    dt, A = 0.1 * rng.random(u.shape, np.float32), -rng.random((64, 16), np.float32)
    print(selective_scan.verify(u, dt, A, B, C))


if __name__ == "__main__":
    main()
