"""A changed setting or replaced method applies, keeps its layer unswitched, or raises."""

import functools
import pickle

import pytest

import surekern

torch = pytest.importorskip("torch")
nn, close = torch.nn, torch.testing.assert_close

EMISSIONS, TAGS = torch.randn(4, 2, 3), torch.zeros(4, 2, dtype=torch.long)


def make_mlp(activation):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), activation).eval(), 20 * torch.randn(8, 4)


def make_cnn(activation):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), activation)
    model[1].running_var.fill_(9)
    return model.eval(), 20 * torch.randn(2, 4, 5)


@pytest.mark.parametrize("make_model", [make_mlp, make_cnn])
@pytest.mark.parametrize("is_changed_after_freezing", [False, True])
@pytest.mark.parametrize(
    ("activation_class", "name", "value"),
    [
        (nn.ReLU6, "max_val", 1.0),
        (nn.ReLU6, "min_val", -1.0),
        (nn.GELU, "approximate", "tanh"),
        (nn.ReLU, "__class__", nn.Tanh),
        (nn.ReLU, "_call_impl", torch.tanh),
    ],
)
def test_activation_settings_apply_in_a_frozen_model(
    make_model, is_changed_after_freezing, activation_class, name, value
):
    model, x = make_model(activation_class())
    frozen = surekern.nn.freeze(model)
    for module in model, frozen:
        setattr(module[-1], name, value)
    if not is_changed_after_freezing:
        frozen = surekern.nn.freeze(model)
    for module in frozen, pickle.loads(pickle.dumps(frozen)):
        close(module(x), model(x))


@pytest.mark.parametrize("layer_class", [nn.Linear, nn.Conv1d, nn.BatchNorm1d, nn.ReLU])
@pytest.mark.parametrize("method_name", ["forward", "__call__"])
def test_patch_to_a_pytorch_class_still_applies(monkeypatch, layer_class, method_name):
    @functools.wraps(original := getattr(layer_class, method_name))
    def add_one(self, x):
        return original(self, x) + 1

    monkeypatch.setattr(layer_class, method_name, add_one)
    for model, x in make_mlp(nn.ReLU()), make_cnn(nn.ReLU()):
        expected = model(x)
        close(surekern.nn.freeze(model)(x), expected)
        surekern.nn.accelerate(model)
        close(model(x), expected)


def test_patch_to_sequential_still_applies(monkeypatch):
    monkeypatch.setattr(nn.Sequential, "forward", lambda self, x: sum(layer(x) for layer in self))
    model, x = make_mlp(nn.ReLU())
    close(surekern.nn.freeze(model)(x), model(x))


def test_replaced_convolution_method_is_not_folded():
    model, x = make_cnn(nn.ReLU())
    model[0]._conv_forward = lambda x, weight, bias: nn.functional.conv1d(x, weight.sign(), bias)
    close(surekern.nn.freeze(model)(x), model(x))


def test_sync_conversion_refuses_a_replaced_forward():
    norm = nn.BatchNorm1d(3)
    norm.forward = norm.forward
    with pytest.raises(TypeError, match="overrides forward"):
        surekern.nn.SyncBatchNorm.convert_sync_batchnorm(norm)


def call_method_that_uses(crf, private_name):
    return crf.decode(EMISSIONS) if private_name == "_viterbi_decode" else crf(EMISSIONS, TAGS)


PRIVATE_METHODS = pytest.mark.parametrize(
    "name", ["_validate", "_compute_score", "_compute_normalizer", "_viterbi_decode"]
)


@PRIVATE_METHODS
def test_crf_refuses_an_override_of_pytorch_crfs_methods(name):
    subclass_instance = type("Custom", (surekern.nn.CRF,), {name: lambda *arguments: 0})(3)
    patched_instance = surekern.nn.CRF(3)
    setattr(patched_instance, name, print)
    for crf in subclass_instance, patched_instance:
        with pytest.raises(TypeError, match=f"overrides pytorch-crf's {name}"):
            call_method_that_uses(crf, name)


def test_crf_subclass_may_decode_with_its_own_method():
    class Greedy(surekern.nn.CRF):
        def _viterbi_decode(self, emissions):
            return emissions.argmax(2).T.tolist()

        def decode(self, emissions):
            return self._viterbi_decode(emissions)

    crf = Greedy(3)
    assert crf.decode(EMISSIONS) == EMISSIONS.argmax(2).T.tolist()
    compiled = torch.compile(crf, fullgraph=True, backend="eager")
    close(compiled(EMISSIONS, TAGS), crf(EMISSIONS, TAGS))


@PRIVATE_METHODS
def test_accelerate_skips_a_patched_crf(monkeypatch, name):
    torchcrf = pytest.importorskip("torchcrf")
    patched, switched = torchcrf.CRF(3), torchcrf.CRF(3)
    surekern.nn.accelerate(switched)
    compiled = torch.compile(switched, fullgraph=True, backend="eager")
    close(compiled(EMISSIONS, TAGS), switched(EMISSIONS, TAGS))
    for crf in patched, switched:
        setattr(crf, name, print)
    assert surekern.nn.accelerate(patched).skipped == {"": f"its {name} has been replaced"}
    with pytest.raises(TypeError, match=f"overrides pytorch-crf's {name}"):
        call_method_that_uses(switched, name)
    monkeypatch.setattr(torchcrf.CRF, name, lambda *arguments: 0)
    assert not surekern.nn.accelerate(torchcrf.CRF(3)).switched
