"""The tutorial's operator: the response of a synapse to events that arrive at uneven times."""

import scanfold as sf


@sf.operator(identity=(0, 0, 0))
def alpha(left, right):
    (t1, p1, q1), (t2, p2, q2) = left, right
    fade = sf.exp(-t2)
    return t1 + t2, p1 * fade + p2, (q1 + t2 * p1) * fade + q2


@sf.kernel("b t, b t d, d -> b t d")
def synapse(gap, x, rate):
    _, _, q = alpha.scan((gap * rate, x, 0), over="t")
    return q
