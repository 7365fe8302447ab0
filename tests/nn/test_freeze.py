import copy
import gc
import inspect
import io
import runpy
import tracemalloc
import weakref

import pytest

import surekern

torch = pytest.importorskip("torch")
from support import models  # noqa: E402

nn, close, freeze = torch.nn, torch.testing.assert_close, surekern.nn.freeze
either_kind = pytest.mark.parametrize("int8", [False, True])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def near(found, expected, int8):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found - expected).norm() <= (0.03 if int8 else 1e-5) * expected.norm()


def same(found, expected):
    close(found, expected, atol=0, rtol=0)


def operations(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return {event.name.removeprefix("aten::") for event in profile.events()}


@either_kind
def test_a_snapshot(int8):
    model, x = nn.Sequential(*models.normed_mlp(), nn.LayerNorm(3), nn.Dropout()), torch.randn(9, 6)
    frozen, before = freeze(model.train(), int8), copy.deepcopy(model.state_dict())
    assert model.training
    assert all(p.requires_grad for p in model.parameters())
    assert type(model[0]) is nn.Linear
    near(y := frozen(x), model.eval()(x), int8)
    same(model.state_dict(), before)
    for tensor in model.state_dict().values():
        tensor.zero_()
    same(frozen(x), y)
    assert not y.requires_grad
    same(freeze(frozen, int8)(x), y)


def test_freezing_again_to_int8():
    model, x = models.normed_mlp(), torch.randn(9, 6)
    same(freeze(freeze(model), int8=True)[3](x[:, :5]), freeze(model[3], int8=True)(x[:, :5]))


def test_a_weight_that_is_also_kept_elsewhere_is_copied():
    model = models.mlp()
    model.kept = [model[0].weight]
    frozen, before = freeze(model), model[0].weight.detach().clone()
    model[0].weight.data.zero_()
    same(frozen.kept[0].data, before)


@either_kind
def test_it_refuses_to_train(int8):
    frozen = freeze(nn.Sequential(nn.Dropout(), *models.mlp()), int8)
    for module in frozen, frozen[1], freeze(nn.ReLU()), freeze(nn.Linear(2, 2)):
        with pytest.raises(RuntimeError, match="a frozen model cannot train"):
            module.train()
        assert module.eval() is module
    assert not any(module.training for module in frozen.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@either_kind
def test_it_runs_the_numpy_layer(dtype, int8):
    from surekern.core.tensors import to_array, to_tensor

    linear = nn.Linear(37, 21, dtype=dtype)
    kind = surekern.Int8FullyConnected if int8 else surekern.FullyConnected
    layer, frozen = kind(to_array(linear.weight), to_array(linear.bias)), freeze(linear, int8)
    for x in torch.randn(2, 3, 37), torch.randn(37), torch.randn(37, 5).T, torch.randn(0, 37):
        same(frozen(x.to(dtype)), to_tensor(layer(to_array(x.to(dtype)))))
    with surekern.force_kernel("reference"):
        slow = freeze(nn.Sequential(linear, nn.ReLU()), int8)
    close(slow(x := torch.randn(4, 37).to(dtype)), frozen(x).relu(), atol=1e-5, rtol=0.01)


def test_int8_rows_do_not_depend_on_the_batch():
    frozen, x = freeze(models.mlp(), int8=True), torch.randn(50, 6)
    x[7] *= 1e6
    same(frozen(x), torch.stack([frozen(row) for row in x]))


def test_bad_input():
    frozen = freeze(nn.Linear(6, 2))
    with pytest.raises(ValueError, match=r"input must have 6 features .* \(2, 5\)"):
        frozen(torch.zeros(2, 5))
    with pytest.raises(ValueError, match="input must have 6 features"):
        frozen(torch.tensor(1.0))
    with pytest.raises(TypeError, match="input must have the layer's type"):
        frozen(torch.zeros(6).double())
    for x in torch.zeros(6, dtype=torch.long), [0.0] * 6, None:
        with pytest.raises(TypeError, match="input must be a tensor"):
            frozen(x)
    with pytest.raises(ValueError, match="for the CPU alone"):
        frozen(torch.zeros(6, device="meta"))
    with pytest.raises(TypeError, match="int8 must be True or False"):
        freeze(frozen, ["0"])
    with pytest.raises(ValueError, match="weight has no shape yet"):
        freeze(nn.LazyLinear(3))
    model = models.mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="2 cannot be frozen: weights must be finite"):
        freeze(model, int8=True)
    number = frozen._number
    for x, outputs in (torch.zeros(5), 2), (torch.zeros(6), 3), (torch.zeros(6).half(), 2):
        with pytest.raises(ValueError, match="must suit a frozen layer"):
            torch.ops.surekern.frozen_linear(x, number, outputs, None)


@either_kind
def test_the_weight_reads_as_a_float_tensor_and_refuses_writes(int8):
    linear, x = nn.Linear(6, 4), torch.randn(3, 6)
    frozen = freeze(linear, int8)
    weight, y = frozen.weight, frozen(x)
    assert (weight.dtype, weight.shape, weight.device) == (x.dtype, (4, 6), x.device)
    near(weight + 0, linear.weight.detach(), int8)
    near(x @ weight.T + frozen.bias, y, int8)
    for values in weight.numpy(), weight.tolist(), copy.deepcopy(weight), weight.detach().clone():
        same(torch.as_tensor(values), weight + 0)
    for write in (
        weight.zero_,
        lambda: weight.data.mul_(2),
        lambda: weight[0].fill_(1),
        lambda: weight.__setitem__(0, 1),
        lambda: setattr(weight, "data", x),
        lambda: torch.add(weight, 1, out=weight),
        lambda: nn.init.zeros_(frozen.bias),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    with pytest.raises(AttributeError, match="weight cannot be replaced"):
        frozen.weight = linear.weight
    same(frozen(x), y)
    assert freeze(nn.Linear(2, 2, bias=False), int8).bias is None


def test_int8_holds_no_float_copy():
    linear = nn.Linear(512, 512)
    freeze(linear, int8=True)(torch.zeros(512))
    tracemalloc.start()
    frozen = freeze(linear, int8=True)
    assert frozen.weight.dtype is torch.float32
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 0.3 * linear.weight.nbytes
    assert not frozen.weight.fetch.cache_info().currsize
    assert [(each.numel(), each.dtype) for each in frozen.parameters()] == [(0, torch.float32)]
    original = weakref.ref(linear.weight.untyped_storage())
    del linear
    gc.collect()
    assert original() is None


@either_kind
@pytest.mark.parametrize("make", [models.mlp, models.folding_mlp])
def test_saving_loses_nothing(make, int8):
    safetensors = pytest.importorskip("safetensors.torch")
    frozen, x, file = freeze(make(), int8), torch.randn(9, 6), io.BytesIO()
    torch.save(frozen.state_dict(), file)
    file.seek(0)
    for state in torch.load(file), safetensors.load(safetensors.save(frozen.state_dict())):
        other = freeze(make(), int8)
        other[-1].weight.sum()
        other.load_state_dict(state)
        same(other(x), frozen(x))
        same(other[-1].weight + 0, frozen[-1].weight + 0)
    with torch.device("meta"):
        skeleton = make()
    empty = freeze(skeleton, int8)
    empty.load_state_dict(frozen.state_dict(), assign=True)
    same(empty(x), frozen(x))


def test_float_state_dicts_are_the_original_s_and_int8_ones_are_not_taken_for_them():
    model, x = models.mlp(), torch.randn(6)
    frozen, small = freeze(models.mlp()), freeze(model, int8=True)
    frozen.load_state_dict(model.state_dict())
    same(frozen.state_dict(), model.state_dict())
    y = small(x)
    with pytest.raises(RuntimeError, match=r'Missing key.*"0.quantized_weight"'):
        small.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.scales"):
        small.load_state_dict(small.state_dict() | {"0.scales": torch.ones(1)})
    same(small(x), y)


@either_kind
def test_tied_weights(int8):
    model, ids = models.Tied(), torch.arange(11)
    frozen = freeze(model, int8)
    assert frozen.again is frozen.hidden
    near(frozen(ids), model(ids), int8)
    same(frozen.embedding.weight, model.embedding.weight)


def test_hooks_from_before_and_after():
    layers = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(), *models.mlp()
    model, x = models.trained(nn.Sequential(*layers)), torch.randn(9, 2, 6)
    model[7].register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    for index in range(5):
        late = freeze(model)
        handle = model[index].register_forward_hook(lambda _, inputs, y: y - 1)
        late[index].register_forward_hook(lambda _, inputs, y: y - 1)
        close((freeze(model)(x), late(x)), (model(x),) * 2)
        handle.remove()
    frozen = freeze(model)
    with nn.modules.module.register_module_forward_hook(lambda _, inputs, y: y + 1):
        close(frozen(x), model(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_subclasses_parametrisations_and_pruning():
    from torch.nn.utils import parametrizations, prune

    model = nn.Sequential(models.Doubling(6, 6), *(nn.Linear(6, 6) for _ in range(5)))
    parametrizations.spectral_norm(model[1])
    nn.utils.weight_norm(model[2])
    prune.l1_unstructured(model[3], "weight", 0.5)
    model[4].forward = torch.tanh
    before, frozen, x = copy.deepcopy(model.state_dict()), freeze(model), torch.randn(4, 6)
    assert [type(layer) is surekern.nn.FrozenLinear for layer in frozen] == [0, 1, 0, 0, 0, 1]
    same(model.state_dict(), before)
    close(frozen(x), model.eval()(x))


@either_kind
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_and_encoder_layers(int8):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    frozen, attention = freeze(model, int8), model.layers[0].self_attn
    with torch.no_grad():
        close(freeze(attention, int8)(x, x, x), attention(x, x, x))
        assert "_transformer_encoder_layer_fwd" in operations(model, x)
        assert "_transformer_encoder_layer_fwd" not in operations(frozen, x)
        expected = model(x, src_key_padding_mask=padding)[~padding]
        # With the first layer left alone, the encoder hands nested tensors to the second.
        for each in frozen, freeze(model, int8, skip="layers.0"):
            near(each(x, src_key_padding_mask=padding)[~padding], expected, int8)
    assert not frozen.layers[0].linear1.weight.fetch.cache_info().currsize
    assert len(surekern.nn.int8_errors(model, x, src_key_padding_mask=padding)) == 4


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_and_sparse_input():
    frozen, parts = freeze(models.mlp(), int8=True), [torch.randn(2, 6), torch.randn(5, 6)]
    for layout in torch.strided, torch.jagged:
        nested = torch.nested.nested_tensor(parts, layout=layout)
        same(list(frozen(nested).unbind()), list(map(frozen, parts)))
    same(frozen(parts[0].to_sparse()), frozen(parts[0]))


@pytest.mark.parametrize(
    ("name", "folds"),
    [
        *((name, True) for name in ("Pair", "Block", "UsesAMethod", "Taps")),
        *((name, False) for name in ("ReadsBoth", "ReadsLater", "CallsTwice", "NormalisesTwice")),
        *((name, False) for name in ("Optional", "Conditional", "Remembers", "Inherits", "Shares")),
    ],
)
def test_folding(name, folds):
    model, x = getattr(models, name)(), torch.randn(2, 4, 5, 5)
    frozen = freeze(model)
    assert any(isinstance(each, surekern.nn.FoldedConv2d) for each in frozen.modules()) == folds
    close(frozen(x), model(x))
    assert inspect.signature(frozen.forward) == inspect.signature(model.forward)


def test_folded_and_fused_layers_take_one_step(monkeypatch):
    frozen = freeze(models.Pair())
    # The norm's forward would call this. Patching `forward` itself would turn the fusion off.
    monkeypatch.setattr(surekern.nn.BatchNorm2d, "_check_input_dim", None)
    assert "conv2d" in operations(frozen, torch.randn(2, 4, 5, 5))
    assert not {"gelu", "relu"} & operations(freeze(models.mlp()), torch.randn(2, 6))


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Linear(6, 5), nn.BatchNorm1d(5), (2, 5, 6)),
        (nn.Linear(6, 5), nn.BatchNorm1d(3), (2, 3, 6)),
        (nn.Linear(6, 5, bias=False), nn.BatchNorm1d(5, affine=False), (2, 6)),
        (nn.Linear(6, 5), nn.BatchNorm1d(5, track_running_stats=False), (9, 6)),
        (nn.Conv1d(2, 5, 1), nn.BatchNorm1d(5), (2, 5)),
        (nn.Conv1d(2, 4, 3, 1, 1, groups=2, padding_mode="reflect"), nn.BatchNorm1d(4), (3, 2, 5)),
        (nn.Conv3d(2, 3, 2), nn.BatchNorm3d(3, eps=0.5), (2, 2, 3, 3, 3)),
        (nn.ConvTranspose2d(3, 3, 2), nn.BatchNorm2d(3), (2, 3, 3, 3)),
    ],
)
def test_folding_at_each_rank(layer, norm, shape):
    model, x = models.trained(nn.Sequential(layer, norm, nn.ReLU())), torch.randn(shape)
    close(freeze(model)(x), model(x))


def test_a_folded_model_can_be_taken_apart():
    model, x = models.Taps().layers, torch.randn(2, 4, 5, 5)
    frozen = freeze(model)
    close([frozen[:1](x), frozen[1:](x)], [model[:1](x), model[1:](x)])
    close((frozen[0].weight + 0, frozen[0].bias), (model[0].weight, model[0].bias))
    assert all(isinstance(new, type(old)) for new, old in zip(frozen, model, strict=True))
    with pytest.raises(RuntimeError, match="read-only"):
        frozen[0].weight.data.zero_()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.insert(1, nn.Tanh()),
        lambda model: setattr(model[0], "padding", (2, 2)),
        lambda model: model[0].bias.data.add_(1),
        lambda model: model[1].running_var.data.mul_(2),
        lambda model: setattr(model[1], "eps", 1.0),
        lambda model: model[1].train(),
        lambda model: model.load_state_dict(models.Taps().layers.state_dict()),
    ],
)
def test_changes_after_folding_take_effect(change):
    model, x = models.Taps().layers, torch.randn(2, 4, 5, 5)
    frozen = freeze(model)
    for each in model, frozen:
        torch.manual_seed(1)
        change(each)
    close(frozen(x), model(x))


def test_code_that_writes_weights_does_not_reach_the_original():
    class Merges(nn.Sequential):
        def train(self, mode=True):
            self[0].weight.data += 1
            return super().train(mode)

    model = Merges(nn.Linear(3, 3))
    before = model[0].weight.detach().clone()
    same(freeze(model)[0].weight + 0, before + 1)
    surekern.nn.int8_errors(model, torch.ones(3))
    same(model[0].weight.data, before)


def test_a_source_file_that_has_changed_is_not_believed(tmp_path):
    file, x = tmp_path / "edited.py", torch.randn(2, 4, 5, 5)
    head = "from support import models\nclass Model(models.Pair):\n    def forward(self, x):\n"
    body = "        x = self.conv(x)\n        return self.norm(x)"
    file.write_text(head + body + " + x\n")
    model = runpy.run_path(str(file))["Model"]()
    file.write_text(head + body + "\n")
    close(freeze(model)(x), model(x))
    assert type(freeze(runpy.run_path(str(file))["Model"]()).conv) is surekern.nn.FoldedConv2d


def test_scales_that_would_lose_the_weights():
    model, x = models.Taps(), torch.randn(2, 4, 5, 5)
    usual = freeze(model)
    model.layers[1].weight.data[0] = 1e-9
    with torch.autocast("cpu", torch.float16):
        close(freeze(model)(x), model(x), atol=0.02, rtol=0.02)
    close(freeze(model).half()(x.half()).float(), model(x), atol=0.02, rtol=0.02)
    model.layers[1].weight.data[0] = 0
    frozen = freeze(model)
    close((frozen(x), frozen.layers(x)), (model(x), model.layers(x)))
    usual.load_state_dict(frozen.state_dict())
    same(usual.layers(x), frozen.layers(x))


def test_errors_say_what_to_skip():
    model, x = models.mlp().train(), torch.randn(30, 6)
    # An input far larger than the rest, which the layer ignores, takes up all of int8's range.
    model[0].bias.data[0], model[2].weight.data[:, 0] = 100, 0
    errors = surekern.nn.int8_errors(model, x)
    assert (next(iter(errors)), len(errors), model.training) == ("2", 3, True)
    y = model[0](x)
    expected = ((freeze(model[0], int8=True)(x) - y).var(1).sum() / y.var(1).sum()).sqrt()
    assert errors["0"] == pytest.approx(expected.item(), rel=1e-3)
    frozen = freeze(model, int8=True, skip="2")
    assert type(frozen[2]) is nn.Linear
    near(frozen(x), model(x), True)


@either_kind
@pytest.mark.parametrize("name", ["bert", "t5", "gpt2", "resnet"])
@pytest.mark.slow
def test_transformers(name, int8):
    pytest.importorskip("transformers")
    model, inputs = models.transformer(name)
    frozen = freeze(model, int8)
    for hidden in False, True:
        found, expected = (each(**inputs, output_hidden_states=hidden) for each in (frozen, model))
        near(found.logits, expected.logits, int8)
        assert list(found) == list(expected)
    for layer in frozen.modules():
        assert type(layer).__name__ not in ("Linear", "Conv1D", "Conv2d")
        if isinstance(layer, surekern.nn.FrozenLinear):
            assert not layer.weight.fetch.cache_info().currsize
    if name in ("t5", "gpt2") and not int8:
        ids = inputs["input_ids"]
        same(*(each.generate(ids, max_new_tokens=3, pad_token_id=0) for each in (frozen, model)))
