"""Naive, safe and online softmax side by side.

The naive one overflows. The safe one takes the maximum first, so its sum must wait for a whole pass over the row.
The online one merges both in one reduction, which may be split over any number of threads or devices.
"""

import numpy as np
from online_softmax import softmax as online

import scanfold as sf


@sf.kernel("... n -> ... n")
def naive(x):
    return sf.exp(x) / sf.sum(sf.exp(x), over="n")


@sf.kernel("... n -> ... n")
def safe(x):
    weight = sf.exp(x - sf.max(x, over="n"))
    return weight / sf.sum(weight, over="n")


def main():
    rows = np.array([[1, 2, 3], [101, 102, 103], [-203, -202, -201], [-np.inf, 0, 0]], np.float32)
    results = {"naive": naive(rows), "safe": safe(rows), "online": online(rows)}
    for at, row in enumerate(rows):
        print(f"x = {row}")
        for name, result in results.items():
            print(f"  {name:7} {result[at].round(4)}")


if __name__ == "__main__":
    main()
