"""Train BERT with a CRF head twice, plain and accelerated, and compare the losses and the times.

python examples/fine_tune.py train.bio
"""

import argparse
import copy
import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from corpus import CorpusError, Sentence, read_corpus
from torch import Tensor, nn
from torchcrf import CRF
from transformers import AutoModel, AutoTokenizer, logging

import surekern.nn


class Tagger(nn.Module):
    def __init__(self, name: str, tags: int) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)
        self.scores = nn.Linear(self.encoder.config.hidden_size, tags)
        self.crf = CRF(tags, batch_first=True)

    def forward(self, ids: Tensor, mask: Tensor, tags: Tensor) -> Tensor:
        hidden = self.encoder(ids, attention_mask=mask).last_hidden_state
        return -self.crf(self.scores(hidden), tags, mask, reduction="token_mean")


def batch_of(sentences: list[Sentence], tokenizer: Any, labels: list[str]) -> tuple[Tensor, ...]:
    """Each piece of a word gets its tag, and the special pieces get one more."""
    words = [sentence.words for sentence in sentences]
    pieces = tokenizer(words, is_split_into_words=True, padding=True, truncation=True)
    tags = [
        [len(labels) if i is None else labels.index(each.labels[i]) for i in pieces.word_ids(row)]
        for row, each in enumerate(sentences)
    ]
    mask = torch.tensor(pieces.attention_mask).bool()
    return torch.tensor(pieces.input_ids), mask, torch.tensor(tags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="CoNLL-U, or a word and its tag on each line")
    parser.add_argument("--model", default="dslim/bert-base-NER", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8, help="sentences in a step")
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be 1 or more")
    try:
        sentences = read_corpus(options.file)
    except CorpusError as error:
        parser.error(str(error))
    logging.set_verbosity_error()
    labels = sorted({label for sentence in sentences for label in sentence.labels})
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    torch.manual_seed(0)
    plain = Tagger(options.model, len(labels) + 1).train()
    fast = copy.deepcopy(plain)

    print(surekern.nn.accelerate(fast))

    runs = [(m, torch.optim.AdamW(m.parameters(), 3e-5, fused=True)) for m in (plain, fast)]
    times: dict[nn.Module, list[float]] = {plain: [], fast: []}
    print("step  plain loss      ms  accelerated      ms")
    for step in range(options.steps):
        drawn = random.Random(step).choices(sentences, k=options.batch)
        batch, line = batch_of(drawn, tokenizer, labels), f"{step + 1:4}"
        for model, optimiser in runs:
            # So that both drop the same units.
            torch.manual_seed(step)
            start = time.perf_counter()
            optimiser.zero_grad()
            (loss := model(*batch)).backward()
            optimiser.step()
            times[model].append(time.perf_counter() - start)
            line += f" {loss.item():11.6f} {1e3 * times[model][-1]:7.0f} "
        print(line, flush=True)
    ratio = statistics.median(a / b for a, b in zip(*times.values(), strict=True))
    print(f"The median step is {ratio:.2f}x as fast.")


if __name__ == "__main__":
    main()
