import functools
import json
import threading

import numpy as np
import pytest

import surekern
from surekern.core import registry

X = np.ones((1, 2, 3), np.float32)


def call(x=X):
    return surekern.axpy(x[..., 0], x, x).flat[0]


def sevens(scale, x, bias, *, out):
    out[0][...] = 7


def test_queries():
    assert [k.target for k in surekern.kernels("crf", precision=np.float32)] == [
        "cpu",
        "cuda",
        "torch",
        "reference",
    ]
    found = surekern.kernels("axpy", precision="bfloat16", layout="channels_last")
    assert [(k.target, k.layout) for k in found] == [
        ("cpu", "channels_last"),
        ("cuda", "channels_last"),
        ("torch", "any"),
        ("reference", "any"),
    ]
    assert found[0].instruction_set in ("avx512", "avx2", "neon", "portable")
    assert (
        found[0].declines(surekern.Call("axpy", "float32", "channels_last", X.shape))
        == "it takes bfloat16, not float32"
    )
    for query in {"op": "nothing"}, {"target": "tpu"}, {"precision": "int3"}, {"layout": "odd"}:
        assert surekern.kernels(**query) == []


def test_which_kernel_follows_type_layout_and_force():
    kernel = surekern.which_kernel("axpy", np.ones((1, 3, 2)).swapaxes(1, 2))
    assert (kernel.target, kernel.precision, kernel.layout) == ("cpu", "float64", "channels_last")
    with surekern.force_kernel("reference", op="crf"):
        assert [surekern.which_kernel(op, X).target for op in ("axpy", "crf_decode")] == [
            "cpu",
            "reference",
        ]
        with surekern.force_kernel("vector"):
            assert surekern.which_kernel("crf", X).target == "cpu"
    assert surekern.which_kernel("crf", X).target == "cpu"


@pytest.mark.usefixtures("scratch_registry")
class TestNewKernels:
    def test_it_is_used_only_when_forced_and_only_in_that_thread(self):
        surekern.register_kernel("axpy", precision="float32")(sevens)
        elsewhere = []
        with surekern.force_kernel("sevens"):
            thread = threading.Thread(target=lambda: elsewhere.append(call()))
            thread.start()
            thread.join()
            assert call() == 7
            with pytest.raises(
                surekern.NoKernelError, match="sevens declines because it takes float32"
            ):
                call(X.astype(float))
        assert elsewhere == [call()] == [2]

    def test_priority_and_declining_and_that_the_choice_is_remembered(self):
        asked = []

        def declines(call):
            asked.append(call.shape)
            return None if call.shape[2] == 3 else "it takes planes of 3"

        assert call() == 2
        surekern.register_kernel("axpy", precision="float32", priority=1, declines=declines)(sevens)
        assert [call(), call(X[..., :2]), call(), call(X[..., :2])] == [7, 2, 7, 2]
        assert asked == [(1, 2, 3), (1, 2, 2)]

    def test_which_kernel_asks_what_dispatch_asks(self):
        asked = []
        surekern.register_kernel(
            "crf", precision="float32", priority=1, declines=lambda call: asked.append(call) or "no"
        )(sevens)
        surekern.which_kernel("crf", X)
        surekern.LinearChainCRF(np.eye(3)).loss(X, [[0, 1]])
        assert asked == [("crf", "float32", "any", (2, 3))] * 2

    def test_falling_back_to_the_reference_warns_every_time(self):
        for key in [key for key in registry._kernels if key[:2] == ("axpy", "cpu")]:
            del registry._kernels[key]
        surekern.register_kernel("axpy", precision="float32", declines=lambda call: "it is idle")(
            sevens
        )
        for _ in range(2):
            with pytest.warns(
                surekern.ReferenceFallbackWarning, match="sevens declines because it is idle"
            ):
                assert call() == 2

    @pytest.mark.parametrize(
        "arguments",
        [
            {"op": "conv"},
            {"precision": "int8"},
            {"layout": "nchw"},
            {"target": "reference"},
            {"name": "plain", "target": "torch"},
        ],
    )
    def test_bad_registration(self, arguments):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            surekern.register_kernel(**{"op": "axpy", "precision": "float32"} | arguments)(sevens)


def test_forcing_an_unknown_name():
    with (
        pytest.raises(ValueError, match="no kernel has the name or target 'typo'"),
        surekern.force_kernel("typo"),
    ):
        call()


def test_another_package_is_found_and_checked(python, tmp_path):
    (tmp_path / "extra.py").write_text(
        "import surekern\n"
        "@surekern.register_kernel('axpy', precision='float32', name='[red]no-bias')\n"
        "def no_bias(scale, x, bias, *, out):\n"
        "    surekern.axpy(scale, x, 0 * bias, out=out[0])\n"
    )
    info = tmp_path / "extra-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[surekern.kernels]\nextra = extra\nbroken = not_there\n"
    )
    output = python("-m", "surekern", "check", "axpy", status=1, PYTHONPATH=tmp_path)
    assert "FAILED axpy cpu float32 any [red]no-bias, channels_first (2, 3, 1): " in output
    assert "fresh values for argument 2 change nothing" in output
    assert "1 failed" in output
    assert "the kernels of not_there were not loaded" in output


def test_importing_and_listing_load_nothing_heavy(python, tmp_path):
    code = "import sys, json, surekern; surekern.kernels(); print(json.dumps(list(sys.modules)))"
    assert not {"numba", "torch", "triton", "jax", "ml_dtypes"} & set(
        json.loads(python("-c", code))
    )
    assert "crf_decode" in python("-m", "surekern", "list", SUREKERN_CACHE_DIR=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("scratch_registry")
@pytest.mark.parametrize(
    ("op", "use"),
    [
        ("axpy", call),
        ("fully_connected", lambda: surekern.fully_connected(X, X[0])),
        ("fully_connected_packed", lambda: surekern.FullyConnected(X[0])(X)),
        ("crf_marginals", lambda: surekern.LinearChainCRF(np.eye(3, dtype="f")).marginals(X)),
    ],
)
def test_a_kernel_that_wraps_a_built_in_one_is_not_bypassed(op, use):
    built_in, calls = surekern.kernels(op, precision="float32")[0].function, []

    @surekern.register_kernel(op, precision="float32", name="mine", priority=1)
    @functools.wraps(built_in)
    def mine(*arguments, out):
        calls.append(built_in(*arguments, out=out))

    use()
    assert len(calls) == 1
