import re
from itertools import pairwise, product

import pytest

from surekern import tagging_constraints

# An entity of type t in each scheme, with t written after each prefix.
ENTITIES = {
    "BIO": "Bt(It)*",
    "IOB1": "It(It|Bt)*",
    "BIOES": "St|Bt(It)*Et",
    "BILOU": "Ut|Bt(It)*Lt",
    "BMES": "St|Bt(Mt)*Et",
}


def allows(rules, path):
    return (
        rules.start[path[0]]
        and rules.end[path[-1]]
        and all(rules.transitions[m] for m in pairwise(path))
    )


@pytest.mark.parametrize("scheme", ENTITIES)
def test_exactly_the_schemes_sequences_are_allowed(scheme):
    prefixes = sorted(set(re.findall("[A-Z]", ENTITIES[scheme])))
    labels = ["O"] + [f"{prefix}-{kind}" for kind in "xy" for prefix in prefixes]
    grammar = re.compile(f"(O|{'|'.join(ENTITIES[scheme].replace('t', kind) for kind in 'xy')})+")
    whole, window = (
        tagging_constraints(labels, scheme),
        tagging_constraints(labels, scheme, start=False, end=False),
    )
    inner = set()
    for path in (p for steps in range(1, 5) for p in product(range(len(labels)), repeat=steps)):
        legal = bool(grammar.fullmatch("".join(labels[tag] for tag in path).replace("-", "")))
        assert allows(whole, path) == legal
        inner |= {path[1:3]} if legal and len(path) == 4 else set()
    assert inner == {pair for pair in product(range(len(labels)), repeat=2) if allows(window, pair)}


def test_types_may_be_absent_or_hold_hyphens():
    rules = tagging_constraints(
        ["B", "I", "B-creative-work", "I-creative-work", "I-creative"], "bio"
    )
    assert rules.transitions[0].tolist() == [True, True, True, False, False]
    assert rules.transitions[2].tolist() == [True, False, True, True, False]


@pytest.mark.parametrize(
    ("labels", "scheme", "error", "message"),
    [
        (["O", "B"], "XYZ", ValueError, "scheme must be one of"),
        (["O", "S-PER"], "BIO", ValueError, r"labels\[1\] is 'S-PER'"),
        (["INTJ"], "BIO", ValueError, r"labels\[0\] is 'INTJ'"),
        ([""], "BIO", ValueError, r"labels\[0\]"),
        ([], "BIO", ValueError, "labels must not be empty"),
        ([0, 1], "BIO", TypeError, r"labels\[0\] must be a string"),
        ("OBI", "BIO", TypeError, "labels must list"),
        ({"O", "B"}, "BIO", TypeError, "in order"),
    ],
)
def test_bad_arguments(labels, scheme, error, message):
    with pytest.raises(error, match=message):
        tagging_constraints(labels, scheme)
