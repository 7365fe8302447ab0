"""Building on the meta device, and transformers' saving and loading."""

import copy
import io
import os

import pytest

import surekern

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from support import models  # noqa: E402

nn, freeze = torch.nn, surekern.nn.freeze


@pytest.fixture(autouse=True)
def poison_unset_memory():
    """In this mode `torch.empty` gives NaN, or the largest integer."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class Tagger(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.crf = transformers.BertModel(config), surekern.nn.CRF(5)
        self.norm = surekern.nn.SyncBatchNorm(4)
        self.post_init()


def assert_initialized(crf, norm):
    for scores in crf.parameters():
        assert type(scores) is nn.Parameter
        assert 0 < scores.abs().max() <= 0.1
    torch.testing.assert_close(norm.state_dict(), nn.BatchNorm1d(4).state_dict())


def test_layers_missing_from_a_checkpoint_are_initialized(tmp_path):
    models.transformer("bert")[0].save_pretrained(tmp_path / "encoder")
    tagger = Tagger.from_pretrained(tmp_path / "encoder")
    assert_initialized(tagger.crf, tagger.norm)
    tagger.crf.transitions.data.fill_(7)
    tagger.norm.running_var.fill_(7)
    tagger.save_pretrained(tmp_path / "tagger")
    loaded = Tagger.from_pretrained(tmp_path / "tagger")
    torch.testing.assert_close(loaded.state_dict(), tagger.state_dict(), rtol=0, atol=0)


def test_to_empty_initializes_layers_and_their_copies():
    with torch.device("meta"):
        layers = nn.ModuleList([surekern.nn.CRF(5), surekern.nn.SyncBatchNorm(4)])
    torch.save(layers, file := io.BytesIO())
    assert b"meta_tensors" not in file.getvalue()
    for module in copy.deepcopy(layers), layers:
        assert_initialized(*module.to_empty(device="cpu"))


def test_switched_converted_and_cast_layers_are_initialized():
    torchcrf = pytest.importorskip("torchcrf")
    with torch.device("meta"):
        layers = nn.ModuleList([torchcrf.CRF(5), nn.BatchNorm1d(4)])
    surekern.nn.accelerate(layers)
    surekern.nn.SyncBatchNorm.convert_sync_batchnorm(layers)
    for module in copy.deepcopy(layers).double().float(), layers:
        assert_initialized(*module.to_empty(device="cpu"))


def test_subclass_reset_parameters_applies_after_meta():
    class ForbidsFirstTag(surekern.nn.CRF):
        def reset_parameters(self):
            super().reset_parameters()
            self.start_transitions.data[0] = -1e4

    with torch.device("meta"):
        crf = ForbidsFirstTag(3)
    assert crf.to_empty(device="cpu").start_transitions[0] == -1e4


def build_model(name):
    if name != "llama":
        return models.transformer(name)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval(), {"input_ids": torch.randint(50, (2, 7))}


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "resnet"])
def test_model_frozen_on_meta_loads_with_the_same_bits(name, int8):
    model, inputs = build_model(name)
    with torch.device("meta"):
        empty = type(model)(model.config)
    frozen, loaded = freeze(model, int8), freeze(empty, int8)
    loaded.load_state_dict(frozen.state_dict(), assign=True)
    assert torch.equal(loaded(**inputs).logits, frozen(**inputs).logits)


@pytest.mark.parametrize("holder", ["buffer", "attribute", "list"])
@pytest.mark.parametrize("is_transformers_model", [False, True])
def test_freeze_refuses_a_meta_tensor_that_loading_cannot_fill(is_transformers_model, holder):
    with torch.device("meta"):
        model = models.transformer("bert")[0] if is_transformers_model else nn.Module()
        model.head = nn.Sequential(nn.Linear(3, 3))
        model.head.register_forward_pre_hook(print)
        if holder == "buffer":
            model.head.register_buffer("table", torch.ones(3), persistent=False)
        else:
            model.head.table = [torch.ones(3)] if holder == "list" else torch.ones(3)
    with pytest.raises(ValueError, match=r"head\.table is on the meta device"):
        freeze(model)
    model.head.table = torch.ones(3)
    assert freeze(model).head.table.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("name", "int8"), [("bert", True), ("gpt2", True), ("resnet", False)])
def test_save_pretrained_refuses_changed_keys_and_names_a_working_method(tmp_path, name, int8):
    model, inputs = models.transformer(name)
    frozen = freeze(model, int8)
    torch.save(frozen, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(**inputs).logits, frozen(**inputs).logits)
    for module in frozen, frozen.base_model, loaded, copy.deepcopy(frozen):
        with pytest.raises(RuntimeError, match=r"torch\.save\(model, path\)"):
            module.save_pretrained(tmp_path, state_dict=module.state_dict())
    assert not os.listdir(tmp_path)


def test_save_pretrained_refuses_a_frozen_part_or_a_packed_parametrization(tmp_path):
    partly_frozen, parametrized = (models.transformer("bert")[0] for _ in range(2))
    partly_frozen.bert = freeze(partly_frozen.bert, int8=True)
    parametrized.classifier = freeze(nn.utils.parametrizations.weight_norm(parametrized.classifier))
    for model in partly_frozen, parametrized:
        for state_dict in None, model.state_dict():
            with pytest.raises(RuntimeError, match="save_pretrained cannot store"):
                model.save_pretrained(tmp_path, state_dict=state_dict)
    assert not list(tmp_path.glob("*.safetensors"))


def test_users_own_save_pretrained_function_may_read_the_state_dict():
    def save_pretrained(model):
        return model.state_dict()

    assert "scales" in save_pretrained(freeze(nn.Linear(2, 2), int8=True))


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_float_frozen_model_saves_as_the_original(tmp_path, name):
    model, inputs = models.transformer(name)
    freeze(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits)
