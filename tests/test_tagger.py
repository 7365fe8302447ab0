import gzip
import os
import random
import re
from pathlib import Path

import pytest
from corpus import CorpusError, read_corpus

ROOT = Path(__file__).parents[1]
TAGGER = ROOT / "examples" / "tagger.py"
DATA = Path(os.environ.get("SUREKERN_TEST_DATA", ROOT.parent / "shared" / "data"))

BIO = "#tag\tO\nZoë\tB-person\n\t\nNew York\tB-place\n\n"
CONLLU = (
    "# text = Don't go\n"
    "1-2\tDon't\t_\t_\t_\t_\t_\t_\t_\t_\n"
    "1\tDo\tdo\tAUX\tVB\t_\t3\taux\t_\t_\n"
    "2\tn't\tnot\tPART\tRB\t_\t3\tadvmod\t_\t_\n"
    "2.1\tyou\tyou\tPRON\tPRP\t_\t_\t_\t_\t_\n"
    "3\tgo\tgo\tVERB\tVB\t_\t0\troot\t_\t_\n\n"
)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("plain.txt", str.encode),
        ("zipped.gz", lambda text: gzip.compress(text.encode())),
        ("windows.txt", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("unfinished.txt", lambda text: text.strip().encode()),
        ("loose.txt", lambda text: ("\n\n" + text.replace("\n", " \n") + "\n").encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, save):
    (tmp_path / name).write_bytes(save(BIO))
    assert [s[:2] for s in read_corpus(tmp_path / name)] == [
        (["#tag", "Zoë"], ["O", "B-person"]),
        (["New York"], ["B-place"]),
    ]
    (tmp_path / name).write_bytes(save(CONLLU))
    assert [s[:2] for s in read_corpus(tmp_path / name)] == [
        (["Do", "n't", "go"], ["AUX", "PART", "VERB"])
    ]
    assert read_corpus(tmp_path / name, "xpos")[0].labels == ["VB", "RB", "VB"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (BIO.encode("utf-16"), "is not UTF-8"),
        (BIO.encode("cp1252"), "is not UTF-8"),
        (b"\n\n", "holds no sentence"),
        (b"a O\nb\n", "line 2: expected a word and a tag"),
        (b"a NN O\n", "line 1: expected a word and a tag"),
        (CONLLU.replace("PART", "_").encode(), "line 4: the word .* has no upos"),
        (CONLLU.replace("\troot", "").encode(), "line 6: expected an ID"),
    ],
)
def test_unusable_files(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(CorpusError, match=message):
        read_corpus(tmp_path / "file")


def figure(name, output):
    return float(re.search(rf"{name}: ([\d.]+)", output)[1])


def test_it_learns_a_made_up_language(python, tmp_path):
    pytest.importorskip("torch")
    rng, phrases = (
        random.Random(0),
        ["the O", "saw O", "Ada B-p", "Ada B-p\nKing I-p", "King B-x\nStreet I-x"],
    )
    file = tmp_path / "made-up.bio"
    file.write_text(
        "\n\n".join("\n".join(rng.choices(phrases, k=rng.randint(1, 9))) for _ in range(400))
    )
    output = python(TAGGER, file, "--scheme", "BIO")
    assert figure("accuracy", output) == figure("entity F1", output) == 100
    file.write_text("a B-x\n\na O\nb I-x\n")
    assert "line 4: BIO does not allow I-x here" in python(
        TAGGER, file, "--test", file, "--scheme", "BIO", status=1
    )


@pytest.mark.skipif(
    not DATA.is_dir(), reason="SUREKERN_TEST_DATA does not name the public data sets"
)
class TestRealData:
    def test_treebank(self, python):
        pytest.importorskip("torch")
        train, test = (
            DATA / "ud-english-ewt" / f"en_ewt-ud-{part}.conllu.gz" for part in ("train", "test")
        )
        output = python(TAGGER, train, "--test", test)
        assert "12544 training sentences, 2077 test sentences, 17 tags" in output
        assert figure("accuracy", output) >= 94.7

    def test_entities_are_always_legal(self, python):
        pytest.importorskip("torch")
        train, test = (
            DATA / "wnut17" / name for name in ("wnut17train.conll", "emerging.test.annotated")
        )
        output = python(TAGGER, train, "--test", test, "--scheme", "BIO")
        assert "3394 training sentences, 1287 test sentences, 13 tags" in output
        assert figure("illegal sequences", output) == 0
        assert figure("entity F1", output) > 10
