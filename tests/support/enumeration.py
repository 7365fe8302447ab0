"""The CRF by its definition: a sum over every path, in float64."""

import math
from itertools import product

import numpy as np


def legal_paths(x, packed):
    """Return (score, path) for one sequence, best first, with ties in the decoder's order."""
    if len(x) == 0:
        return [(0.0, ())]
    x, packed = x.astype(float).tolist(), packed.astype(float).tolist()
    scored = []
    for path in product(range(len(packed[0])), repeat=len(x)):
        terms = [packed[0][path[0]], packed[1][path[-1]]]
        terms += [x[t][tag] for t, tag in enumerate(path)]
        terms += [packed[2 + path[t - 1]][path[t]] for t in range(1, len(path))]
        if -math.inf not in terms:
            scored.append((math.fsum(terms), path))
    return sorted(scored, key=lambda each: (-each[0], each[1][::-1]))


def sums(paths, tags):
    """Return log Z, the marginals and the packed counts of some paths."""
    top = paths[0][0]
    total = math.fsum(math.exp(score - top) for score, _ in paths)
    marginals, counts = np.zeros((len(paths[0][1]), tags)), np.zeros((tags + 2, tags))
    for score, path in paths:
        probability = math.exp(score - top) / total
        for t, tag in enumerate(path):
            marginals[t, tag] += probability
            counts[0 if t == 0 else 2 + path[t - 1], tag] += probability
        if path:
            counts[1, path[-1]] += probability
    return top + math.log(total), marginals, counts


def agreeing(paths, labels):
    return [
        each for each in paths if all(b in (a, -100) for a, b in zip(each[1], labels, strict=True))
    ]
