"""Find the names in a text with BERT frozen to int8, and print the speed-up over the float model.

python examples/tag_text.py "Ada Lovelace wrote to Charles Babbage from Surrey."
"""

import argparse
import sys
import timeit

from transformers import AutoModelForTokenClassification, AutoTokenizer, logging, pipeline

import surekern.nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="*", help="by default, standard input")
    parser.add_argument("--model", default="dslim/bert-base-NER", help="a hub name or a folder")
    options = parser.parse_args()
    text = " ".join(options.text) or sys.stdin.read()
    if not text.strip():
        parser.error("the text is empty")
    logging.set_verbosity_error()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForTokenClassification.from_pretrained(options.model)

    frozen = surekern.nn.freeze(model, int8=True)

    # With a stride, a long text is taken in overlapping windows and not cut short.
    settings = {"aggregation_strategy": "first", "stride": 32, "device": "cpu"}
    plain, fast = (pipeline("ner", m, tokenizer=tokenizer, **settings) for m in (model, frozen))
    for name in fast(text):
        print(f"{name['entity_group']:5} {' '.join(text[name['start'] : name['end']].split())}")
    before, after = (
        min(timeit.repeat(lambda f=f: f(text), number=1, repeat=3)) for f in (plain, fast)
    )
    print(
        f"float32 {1e3 * before:.1f} ms, int8 {1e3 * after:.1f} ms: {before / after:.1f}x as fast"
    )


if __name__ == "__main__":
    main()
