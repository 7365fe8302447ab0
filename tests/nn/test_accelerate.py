import copy
import pickle

import pytest

import surekern

torch = pytest.importorskip("torch")
from support import models  # noqa: E402

nn, close = torch.nn, torch.testing.assert_close


@pytest.fixture(autouse=True)
def on_our_kernels(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(surekern.nn.Linear, "least_work", 0)


def both(model, **keywords):
    twin = copy.deepcopy(model)
    return model, twin, surekern.nn.accelerate(twin, **keywords)


def assert_train_alike(plain, fast, run):
    for model in plain, fast:
        optimiser = torch.optim.SGD(model.parameters(), 0.05, fused=True)
        for step in range(3):
            torch.manual_seed(step)
            optimiser.zero_grad()
            run(model).square().mean().backward()
            optimiser.step()
    close(fast.state_dict(), plain.state_dict())


def test_only_the_classes_change_and_that_can_be_undone():
    model = models.normed_mlp().train()
    before, classes = model.state_dict(keep_vars=True), list(map(type, model))
    report = surekern.nn.accelerate(model)
    assert report.switched == {"0": nn.Linear, "1": nn.BatchNorm1d, "3": nn.Linear}
    assert str(report).splitlines() == [
        "Switched 2 Linear, 1 BatchNorm1d.",
        "In 1: on a GPU, training and small inference calls are left to PyTorch.",
    ]
    assert (type(model[0]), type(model[1])) == (surekern.nn.Linear, surekern.nn.BatchNorm1d)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert set(surekern.nn.accelerate(model).skipped.values()) == {"already surekern's"}
    assert type(pickle.loads(pickle.dumps(model))[0]) is surekern.nn.Linear
    for _ in range(2):
        report.undo()
        assert list(map(type, model)) == classes


def test_undoing_refuses_to_lose_a_later_change():
    model = models.normed_mlp()
    report = surekern.nn.accelerate(model)
    nn.utils.parametrizations.weight_norm(model[3])
    with pytest.raises(RuntimeError, match="3 has since become a ParametrizedLinear"):
        report.undo()
    assert type(model[0]) is surekern.nn.Linear


@pytest.mark.parametrize(
    ("make", "shape"), [(models.normed_mlp, (9, 6)), (models.Block, (3, 4, 5, 5))]
)
def test_training(make, shape):
    plain, fast, _ = both(make().double().train())
    assert_train_alike(plain, fast, lambda model: model(torch.randn(shape).double()))


def test_tied_weights():
    plain, fast, report = both(models.Tied().double())
    assert list(report.switched) == ["hidden", "head"]
    assert_train_alike(plain, fast, lambda model: model(torch.randint(11, (5,))))
    assert fast.head.weight is fast.embedding.weight


def test_hooks_stay():
    model, seen = models.mlp(), []
    model[0].register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    handle = model[0].register_forward_hook(lambda _, inputs, y: y + 1)
    model[2].register_full_backward_hook(lambda _, dx, dy: seen.append(dx[0]))
    x = torch.randn(4, 6)
    (expected := model(x)).sum().backward()
    surekern.nn.accelerate(model)
    (found := model(x)).sum().backward()
    close((found, seen[1]), (expected, seen[0]))
    handle.remove()
    assert not torch.allclose(model(x), expected)


def test_what_has_its_own_behaviour_is_left_and_reported():
    from torch.nn.utils import parametrizations, prune

    layers = [models.Doubling(6, 6), *(nn.Linear(6, 6) for _ in range(3)), nn.LazyLinear(2)]
    model = nn.Sequential(*layers)
    parametrizations.orthogonal(model[1])
    model[2].forward = torch.tanh
    prune.l1_unstructured(model[3], "weight", 0.5)
    report, x = surekern.nn.accelerate(model), torch.randn(4, 6)
    assert list(report.switched) == ["3"]
    assert str(report).splitlines()[1:] == [
        "Skipped 0: Doubling is a class with its own behaviour.",
        "Skipped 1: parametrised, which gives it a class of its own.",
        "Skipped 2: its forward has been replaced.",
        "Skipped 4: LazyLinear is a class with its own behaviour.",
    ]
    found = model(x)
    report.undo()
    close(found, model(x))


def test_a_parametrisation_added_afterwards():
    plain, fast, _ = both(models.normed_mlp().double().train())
    for model in plain, fast:
        nn.utils.parametrizations.weight_norm(model[0])
        nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Softplus())
    assert_train_alike(plain, fast, lambda model: model(torch.randn(9, 6).double()))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_and_encoder_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    plain, fast, report = both(nn.TransformerEncoder(layer, 2).double())
    assert "never calls it" in report.skipped["layers.0.self_attn.out_proj"]
    assert_train_alike(plain, fast, lambda model: model(torch.randn(2, 5, 8).double()))
    x, padding = torch.randn(2, 5, 8).double(), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        for _ in range(2):
            close(*(model.eval()(x, src_key_padding_mask=padding) for model in (fast, plain)))
            # A hook turns the layer's fast path off, and then it hands nested tensors on.
            fast.layers[1].linear1.register_forward_hook(lambda *_: None)


def test_pytorch_crf():
    torchcrf = pytest.importorskip("torchcrf")
    plain, fast, report = both(torchcrf.CRF(4, batch_first=True).double())
    assert (type(fast).forward, report.switched) == (surekern.nn.CRF.forward, {"": torchcrf.CRF})
    fast = pickle.loads(pickle.dumps(twin := fast))
    x, tags = torch.randn(3, 5, 4).double(), torch.randint(4, (3, 5))
    mask = torch.arange(5) < torch.tensor([[5], [2], [1]])
    assert_train_alike(plain, fast, lambda crf: crf(x, tags, mask, reduction="token_mean"))
    assert fast.decode(x, mask) == plain.decode(x, mask)
    inputs = x.transpose(0, 1), mask.T
    close(fast._compute_normalizer(*inputs), plain._compute_normalizer(*inputs))
    twin.constraints = surekern.tagging_constraints(["O", "B-X", "I-X", "B-Y"], "BIO")
    with pytest.raises(RuntimeError, match="has constraints"):
        report.undo()


def test_skip():
    model = nn.ModuleDict({"a": models.mlp(), "b": models.normed_mlp()})
    for skip, left in [
        ("a", "a.0 a.2 a.4"),
        (["*.0", model["a"][4]], "a.0 a.4 b.0"),
        (nn.BatchNorm1d, "b.1"),
        (model["b"], "b.0 b.1 b.3"),
    ]:
        report = surekern.nn.accelerate(model, skip=skip)
        assert report.skipped == dict.fromkeys(left.split(), "in skip")
        report.undo()
    for function in surekern.nn.accelerate, surekern.nn.freeze:
        with pytest.raises(ValueError, match="skip has 'c', which is no module"):
            function(model, skip=["a", "c"])
        with pytest.raises(TypeError, match="skip must hold names"):
            function(model, skip=torch.Tensor)
        with pytest.raises(TypeError, match="model must be a torch"):
            function(model.state_dict())
    assert type(model["b"][0]) is nn.Linear


@pytest.mark.parametrize("name", ["bert", "t5", "gpt2", "resnet"])
@pytest.mark.slow
def test_transformers(name):
    pytest.importorskip("transformers")
    model, inputs = models.transformer(name)
    plain, fast, report = both(model)
    assert report.switched
    close(fast(**inputs).logits, plain(**inputs).logits, atol=1e-4, rtol=1e-4)
