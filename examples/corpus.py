"""Reading tagged sentences from CoNLL-U and two-column files."""

import gzip
import re
import zlib
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

_CONLLU_FIELDS = 10
_CONLLU_COLUMNS = {"upos": 3, "xpos": 4}
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
# Not str.split: a no-break space can be a word, or part of one.
_BLANKS = " \t"


class CorpusError(Exception):
    """A file cannot be used. The message says where and why."""


class Sentence(NamedTuple):
    words: list[str]
    labels: list[str]
    lines: list[int]


def _conllu_word(line: str, column: str) -> tuple[str, str] | None:
    if line.startswith("#"):
        return None
    fields = [field.strip(" ") for field in line.split("\t")]
    if len(fields) != _CONLLU_FIELDS or not _CONLLU_ID.fullmatch(fields[0]):
        raise ValueError(f"expected an ID and nine more fields between tabs, found {line[:60]!r}")
    if not fields[0].isdecimal():
        return None
    if fields[_CONLLU_COLUMNS[column]] in ("_", ""):
        raise ValueError(f"the word {fields[1]!r} has no {column}")
    return fields[1], fields[_CONLLU_COLUMNS[column]]


def _two_column_word(line: str, column: str) -> tuple[str, str] | None:
    if line.startswith("-DOCSTART-"):
        return None
    fields = re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
    if len(fields) != 2:
        raise ValueError(
            f"expected a word and a tag, with a tab or spaces between, found {line[:60]!r}"
        )
    return fields[0], fields[1]


def read_corpus(path: Path, column: str = "upos") -> list[Sentence]:
    """Return a file's sentences, which blank lines separate. `column` applies to CoNLL-U."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            lines = [line.strip(_BLANKS + "\n") for line in file]
    except UnicodeDecodeError:
        raise CorpusError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise CorpusError(f"cannot read {path}: {error}") from None

    first = next((line for line in lines if line and not line.startswith("#")), "")
    is_conllu = ".conllu" in path.suffixes or first.count("\t") == _CONLLU_FIELDS - 1
    parse, sentences = _conllu_word if is_conllu else _two_column_word, []
    for blank, block in groupby(enumerate(lines, 1), key=lambda numbered: not numbered[1].strip()):
        rows = []
        for number, line in [] if blank else block:
            try:
                if word := parse(line, column):
                    rows.append((*word, number))
            except ValueError as error:
                raise CorpusError(f"{path}, line {number}: {error}") from None
        if rows:
            sentences.append(Sentence(*map(list, zip(*rows, strict=True))))
    if not sentences:
        raise CorpusError(f"{path} holds no sentence")
    return sentences
