"""The scripts for pretrained models, on a tiny BERT in a folder."""

import re
import string
from importlib import import_module

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    letters = string.ascii_lowercase
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=128).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(pieces), num_hidden_layers=1, id2label={0: "O", 1: "B-PER"}, **sizes
    )
    model = transformers.BertForTokenClassification(config)
    model.classifier.bias.data[1] = 10
    model.save_pretrained(tmp_path)
    (tmp_path / "words.bio").write_text("ada\tB-PER\nwrote\tO\n\nto\tO\ncharles\tB-PER\n")

    def run(script, *arguments):
        monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
        import_module(script).main()
        return capsys.readouterr().out.splitlines()

    return run


def test_a_long_text_is_tagged_to_its_end(run, tmp_path):
    *names, speed = run("tag_text", "ada " * 100, "charles", "--model", tmp_path)
    assert names == ["PER   ada"] * 100 + ["PER   charles"]
    assert re.fullmatch(r"float32 .* ms, int8 .* ms: .*x as fast", speed)


def test_both_models_follow_one_loss_curve(run, tmp_path):
    pytest.importorskip("torchcrf")
    report, _, *steps, _ = run(
        "fine_tune", tmp_path / "words.bio", "--model", tmp_path, "--steps=3"
    )
    assert (report, len(steps)) == ("Switched 8 Linear, 1 CRF.", 3)
    for _, plain, _, fast, _ in map(str.split, steps):
        assert float(fast) == pytest.approx(float(plain), abs=1e-5)


@pytest.mark.slow
def test_the_comparison(run, tmp_path, monkeypatch):
    script = import_module("compare_models")
    monkeypatch.setattr(script, "MODELS", {str(tmp_path): "AutoModel"})
    monkeypatch.setattr(script, "SHAPES", [(1, 8)])
    lines = run("compare_models", tmp_path / "words.bio", "unused.npz")
    errors = {line[:16].strip(): float(line.split()[-4]) for line in lines[3:]}
    assert errors["freeze"] < 1e-6 < errors["freeze, int8"] < errors["quantize_dynamic"]
