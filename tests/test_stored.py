"""Objects saved by a release must open in every later one. Never regenerate the files."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import surekern

STORED = Path(__file__).parent / "stored"
# Both hold the scores arange(15)/10, packed, under BIO constraints on O, B, I.
X = np.array([[[2, 1, 3], [0, 0, 3]]], np.float32)
SCORES = {(0, 0): 2.9, (0, 1): 3.1, (1, 0): 2.3, (1, 1): 2.5, (1, 2): 5.7}
LOSS = np.log(np.exp(list(SCORES.values())).sum()) - SCORES[1, 2]


def test_linear_chain_crf():
    crf = pickle.loads((STORED / "linear_chain_crf-0.1.0.pickle").read_bytes())
    assert crf.loss(X, [[1, 2]]) == pytest.approx(LOSS, abs=1e-6)


def test_module():
    torch = pytest.importorskip("torch")
    crf = torch.load(STORED / "nn_crf-0.1.0.pt", weights_only=False)
    assert -crf(torch.tensor(X), torch.tensor([[1, 2]])).item() == pytest.approx(LOSS, abs=1e-6)


def test_batch_norm_modules():
    """1d, 2d, 3d and Sync, with weight 2, bias 0.5, running mean 1 and running variance 4."""
    torch = pytest.importorskip("torch")
    layers = torch.load(STORED / "nn_batch_norm-0.2.0.pt", weights_only=False)
    for layer, rank in zip(layers, (3, 4, 5, 2), strict=True):
        x = torch.full((2,) * rank, 7.0)
        assert (layer(x, mask=x[:, 0] > 0) == 6.5).all()


def test_fully_connected_layers():
    # The float ones hold [[1, 2, -3], [0.5, -1, 0.25]], the bias [1, -2], and a ReLU.
    layers = pickle.loads((STORED / "fully_connected-0.2.0.pickle").read_bytes())
    for name in "float32", "float64", "float16", "bfloat16":
        y = layers[name]([4, 2, 1])
        assert (y.tolist(), y.dtype.name) == ([6, 0], name)
    assert layers["int8"]([4, 2, 1]) == pytest.approx([6, 0], abs=0.05)
    assert layers["quantized"]([30, 0, 25]).tolist() == [13, 8]
    assert layers["fixed_point"]([8192, -12288]).tolist() == [4101]


def test_frozen_models():
    """Conv1d, BatchNorm1d, ReLU, Flatten, Linear, BatchNorm1d and Linear, beside their results."""
    torch = pytest.importorskip("torch")
    nn, stored = torch.nn, torch.load(STORED / "nn_frozen-0.3.0.pt", weights_only=False)
    for int8 in False, True:
        pickled, state, expected = stored[int8]
        layers = nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.ReLU(), nn.Flatten(), nn.Linear(6, 4)
        loaded = surekern.nn.freeze(
            nn.Sequential(*layers, nn.BatchNorm1d(4), nn.Linear(4, 2)), int8
        )
        loaded.load_state_dict(state)
        for model in pickled, loaded:
            torch.testing.assert_close(model(stored["x"]), expected)
    conv1d, expected = stored["conv1d"]
    torch.testing.assert_close(conv1d(stored["x"]), expected)


def test_linear_module():
    torch = pytest.importorskip("torch")
    linear = torch.load(STORED / "nn_linear-0.2.0.pt", weights_only=False)
    assert linear(torch.tensor([4.0, 2, 1])).tolist() == [6, -1.75]


def test_quantization_with_an_axis():
    q = pickle.loads((STORED / "quantization-0.5.0.pickle").read_bytes())
    assert q.quantize([[2, 2], [4, 4]]).tolist() == [[5, 4], [9, 5]]


def test_switched_norm_and_frozen_model_that_refuses_save_pretrained():
    """The norm has averaged one batch: a mean of 2 in channel 0, and a NaN in channel 1."""
    torch = pytest.importorskip("torch")
    stored = torch.load(STORED / "nn_modules-0.5.0.pt", weights_only=False)
    stored["norm"](torch.tensor([[5.0, 5], [7, 7]]))
    assert stored["norm"].running_mean.tolist() == [4, 6]
    assert stored["frozen"](torch.ones(2)).item() == pytest.approx(3)
    with pytest.raises(RuntimeError, match="save_pretrained cannot store"):
        stored["frozen"].save_pretrained("unused")


def test_switched_crf():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("torchcrf")
    crf = torch.load(STORED / "nn_switched_crf-0.4.0.pt", weights_only=False)
    assert -crf(torch.tensor(X), torch.tensor([[1, 2]])).item() == pytest.approx(LOSS, abs=1e-6)


def list_stored_objects():
    """Return an instance of each class that users store."""
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("torchcrf")
    objects = [
        pickle.loads((STORED / "linear_chain_crf-0.1.0.pickle").read_bytes()),
        *pickle.loads((STORED / "fully_connected-0.2.0.pickle").read_bytes()).values(),
        surekern.Quantization(1, 0, np.int8),
        surekern.Constraints(np.eye(2, dtype=bool)),
        surekern.BatchNormSaved([0.0], [1.0]),
    ]
    for name in "nn_crf-0.1.0", "nn_linear-0.2.0", "nn_switched_crf-0.4.0":
        objects.append(torch.load(STORED / f"{name}.pt", weights_only=False))
    objects += torch.load(STORED / "nn_batch_norm-0.2.0.pt", weights_only=False)
    frozen = torch.load(STORED / "nn_frozen-0.3.0.pt", weights_only=False)
    model, _, _ = frozen[True]
    return [*objects, model[0], model[4], model.forward, frozen["conv1d"][0]]


class PublicNameUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("surekern"):
            assert module in ("surekern", "surekern.nn", "surekern.nn.frozen"), name
        return super().find_class(module, name)


def test_pickles_name_only_public_modules():
    for stored in list_stored_objects():
        assert type(PublicNameUnpickler(io.BytesIO(pickle.dumps(stored))).load()) is type(stored)


def test_pickle_from_a_later_release_is_refused(monkeypatch):
    objects = list_stored_objects()
    with monkeypatch.context() as patch:
        patch.setattr("surekern.core.storage.FORMAT_VERSION", 99)
        pickles = list(map(pickle.dumps, objects))
    for data in pickles:
        with pytest.raises(ValueError, match=r"format version 99.*upgrade surekern"):
            pickle.loads(data)


def test_objects_with_a_format_version():
    """The objects of `list_stored_objects`, as 0.5.0 writes them."""
    expected = list_stored_objects()
    torch = pytest.importorskip("torch")
    loaded = torch.load(STORED / "versioned-0.5.0.pt", weights_only=False)
    assert list(map(type, loaded)) == list(map(type, expected))
    crf, *_ = loaded
    assert crf.loss(X, [[1, 2]]) == pytest.approx(LOSS, abs=1e-6)
    for actual, original in zip(loaded, expected, strict=True):
        if isinstance(original, torch.nn.Module):
            torch.testing.assert_close(actual.state_dict(), original.state_dict())
        elif hasattr(original, "weights"):
            np.testing.assert_array_equal(actual.weights, original.weights)
