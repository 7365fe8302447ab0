"""Train and score a CRF tagger on CoNLL-U or two-column BIO files.

    python examples/tagger.py train.conllu --test test.conllu
    python examples/tagger.py train.bio --test test.bio --scheme BIO

Each word has 13 hashed features, whose rows of a sparse table sum to its tag scores.
"""

import argparse
import random
import re
import sys
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from corpus import CorpusError, Sentence, read_corpus
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

import surekern
import surekern.nn

FEATURES = 13
BATCH_SIZE = 32
LEARNING_RATE = 0.1


def word_shape(word: str) -> str:
    """Return "Xx-d" for "Boeing-747"."""
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word
    )
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))


def hashed_features(words: list[str], buckets: int) -> Tensor:
    """Return (words, FEATURES) rows of the table."""
    lower = ["<start>", *(word.lower() for word in words), "<end>"]
    rows = []
    for word, before, plain, after in zip(words, lower, lower[1:], lower[2:], strict=False):
        features = ["", word, plain, word_shape(word), before, after]
        features += [plain[:n] for n in (1, 2, 3)] + [plain[-n:] for n in (1, 2, 3, 4)]
        rows.append(
            [zlib.crc32(f"{kind} {f}".encode()) % buckets for kind, f in enumerate(features)]
        )
    return torch.tensor(rows)


class Example(NamedTuple):
    features: Tensor
    tags: Tensor


class Batch(NamedTuple):
    features: Tensor
    """(words, FEATURES), sentence after sentence."""
    tags: Tensor
    mask: Tensor


def collate(examples: list[Example]) -> Batch:
    lengths = torch.tensor([len(example.tags) for example in examples])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    tags = torch.zeros(mask.shape, dtype=torch.long)
    tags.masked_scatter_(mask, torch.cat([example.tags for example in examples]))
    return Batch(torch.cat([example.features for example in examples]), tags, mask)


class Tagger(nn.Module):
    def __init__(self, crf: nn.Module, tags: int, buckets: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag.from_pretrained(
            torch.zeros(buckets, tags), freeze=False, mode="sum", sparse=True
        )
        self.crf = crf

    def emissions(self, batch: Batch) -> Tensor:
        scores = self.table(batch.features)
        padded = scores.new_zeros(batch.mask.numel(), scores.shape[1])
        places = batch.mask.flatten().nonzero()[:, 0]
        return padded.index_copy_(0, places, scores).unflatten(0, batch.mask.shape)


def train_epoch(model: Tagger, optimiser: torch.optim.Optimizer, examples: list[Example]) -> float:
    """Return the mean loss of a sentence."""
    total, errors = 0.0, Console(stderr=True)
    starts = range(0, len(examples), BATCH_SIZE)
    for start in track(
        starts, "training", console=errors, transient=True, disable=not errors.is_terminal
    ):
        batch = collate(examples[start : start + BATCH_SIZE])
        loss = -model.crf(model.emissions(batch), batch.tags, batch.mask)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.item()
    return total / len(examples)


@torch.no_grad()
def predict(model: Tagger, examples: list[Example]) -> list[list[int]]:
    batches = (collate(examples[i : i + BATCH_SIZE]) for i in range(0, len(examples), BATCH_SIZE))
    return [path for b in batches for path in model.crf.decode(model.emissions(b), b.mask)]


def first_illegal(path: list[int], rules: surekern.Constraints) -> int | None:
    """Return the place of the first tag that breaks the rules."""
    allowed = [rules.start[path[0]], *rules.transitions[path[:-1], path[1:]]]
    allowed[-1] &= rules.end[path[-1]]
    return None if all(allowed) else allowed.index(False)


def entities(labels: list[str]) -> set[tuple[int, int, str]]:
    """Return the first word, last word and type of each entity."""
    found: list[tuple[int, int, str]] = []
    for place, (before, label) in enumerate(zip(["O", *labels], labels, strict=False)):
        if label[0] in "IMEL" and before[0] in "BIM" and before[2:] == label[2:]:
            found[-1] = found[-1][0], place, label[2:]
        elif label != "O":
            found.append((place, place, label[2:]))
    return set(found)


def entity_f1(predicted: list[list[str]], sentences: list[Sentence]) -> float:
    pairs = [(entities(p), entities(s.labels)) for p, s in zip(predicted, sentences, strict=True)]
    return 2 * sum(len(a & b) for a, b in pairs) / max(1, sum(len(a) + len(b) for a, b in pairs))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("train", type=Path, help="UTF-8, gzipped if it ends in .gz")
    parser.add_argument("--test", type=Path, help="by default, a tenth of train is held out")
    parser.add_argument("--column", choices=["upos", "xpos"], default="upos", help="of CoNLL-U")
    parser.add_argument("--scheme", help="obey BIO, IOB1, BIOES, BILOU or BMES, and score entities")
    parser.add_argument("--crf", choices=["surekern", "pytorch-crf"], default="surekern")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def load(options: argparse.Namespace) -> tuple[list[Sentence], list[Sentence]]:
    train = read_corpus(options.train, options.column)
    if options.test:
        return train, read_corpus(options.test, options.column)
    if len(train) < 2:
        raise CorpusError(f"{options.train} has one sentence, so none can be held out; give --test")
    random.shuffle(train)
    held_out = max(1, len(train) // 10)
    return train[held_out:], train[:held_out]


def scheme_rules(
    options: argparse.Namespace, labels: list[str], train: list[Sentence]
) -> surekern.Constraints:
    try:
        rules = surekern.tagging_constraints(labels, options.scheme)
    except ValueError as error:
        raise CorpusError(f"{options.train}: {error}") from None
    for sentence in train:
        if (
            place := first_illegal([labels.index(label) for label in sentence.labels], rules)
        ) is not None:
            where = f"{options.train}, line {sentence.lines[place]}"
            raise CorpusError(
                f"{where}: {options.scheme} does not allow {sentence.labels[place]} here"
            )
    return rules


def main() -> None:
    options = parse_arguments()
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    train, test = load(options)
    labels = sorted({label for sentence in train for label in sentence.labels})
    rules = scheme_rules(options, labels, train) if options.scheme else None
    print(f"{len(train)} training sentences, {len(test)} test sentences, {len(labels)} tags")

    numbers = {label: number for number, label in enumerate(labels)}
    buckets = min(1 << 20, (1 << 26) // len(labels))

    def encode(sentence: Sentence) -> Example:
        # Test tags are not used, so one that training never saw can be anything here.
        tags = torch.tensor([numbers.get(label, 0) for label in sentence.labels])
        return Example(hashed_features(sentence.words, buckets), tags)

    if options.crf == "surekern":
        crf: nn.Module = surekern.nn.CRF(len(labels), batch_first=True, constraints=rules)
    else:
        import torchcrf

        crf = torchcrf.CRF(len(labels), batch_first=True)
    model, examples = Tagger(crf, len(labels), buckets), list(map(encode, train))
    optimiser = torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)
    torch.sparse.check_sparse_tensor_invariants.disable()
    for epoch in range(1, options.epochs + 1):
        random.shuffle(examples)
        start = time.perf_counter()
        loss = train_epoch(model, optimiser, examples)
        print(f"epoch {epoch}: loss {loss:.3f}, {time.perf_counter() - start:.2f} s")

    paths = predict(model, list(map(encode, test)))
    predicted = [[labels[tag] for tag in path] for path in paths]
    right = [
        a == b
        for p, s in zip(predicted, test, strict=True)
        for a, b in zip(p, s.labels, strict=True)
    ]
    print(f"accuracy: {sum(right) / len(right):.2%} of {len(right)} words")
    if rules is not None:
        print(f"entity F1: {entity_f1(predicted, test):.2%}")
        print(f"illegal sequences: {sum(first_illegal(path, rules) is not None for path in paths)}")


if __name__ == "__main__":
    try:
        main()
    except CorpusError as error:
        sys.exit(str(error))
