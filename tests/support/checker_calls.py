"""The entry points of surekern.testing, as subjects like those of array_calls.py."""

import numpy as np

from surekern import testing
from surekern.testing import Case, inout, sweep, tensor


def closeness(draw):
    name = draw.one(
        "is_close", "near", "ulp_distance", "assert_close", "assert_near", "assert_equal"
    )

    def call(**given):
        try:
            return getattr(testing, name)(**given)
        except AssertionError as error:
            return str(error)

    shape, dtype = draw.shape(1, 0, 2, 3), draw.one(None, None, "int16", "complex64")
    first = draw.integers(shape, -9, 9, dtype) if dtype else draw.floats(*shape)
    second = draw.one(first, draw.integers(shape, -2, 2, dtype or draw.dtype))
    if "near" in name or name == "ulp_distance":
        given = {"a": first, "b": second} | ({"tol": 1.5} if "near" in name else {})
    else:
        given = {"actual": first, "expected": second}
        given |= {"atol": 1.5, "rtol": 0.25} if "close" in name else {}
    return call, given | ({} if name == "ulp_distance" else {"equal_nan": draw.sometimes()})


def declarations(draw):
    make, given = draw.one(
        (tensor, {"shape": (2, "n"), "dtype": draw.dtype, "low": -1, "high": 2, "order": (1, 0)}),
        (sweep, {"name": "n", "tile": 4, "sizes": [1, 5]}),
        (inout, {"argument": draw.floats(3, 2)}),
    )
    return lambda **given: repr(make(**given)).replace(">", "").count(","), given


def checks(draw):
    """Each check passes or fails; the subject says which."""
    options = {"seed": 1, "atol": None, "rtol": None, "out_dtype": None, "precision": None}
    options |= {"strided": False, "runs": 1, "timeout": 60}
    declared = {"arguments": (tensor(3),), "name": "small", "fills": (), "out": None}

    def call(arguments, name, fills, out, **given):
        check = testing.check_kernel if "kernel" in given else testing.check_gradient
        cases = given.pop("cases") if "cases" in given else [Case(arguments, name, out, fills)]
        return check(cases=cases, isolate=False, **given).ok

    functions = draw.one(
        {"kernel": np.negative, "reference": np.negative},
        {"kernel": np.negative, "reference": np.negative, "cases": [(draw.floats(2, 3),)]},
        {"forward": np.negative, "backward": lambda dy, x: -dy},
    )
    return call, declared | functions | (options if "kernel" in functions else {"seed": 1})


SUBJECTS = [closeness, declarations, checks]
