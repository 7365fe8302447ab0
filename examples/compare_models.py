"""Measure pretrained models after accelerate, freeze and quantize_dynamic: time, memory and error.

python examples/compare_models.py sentences.conllu photos.npz

The .npz has `images`: RGB photos as uint8, (N, 224, 224, 3).
"""

import argparse
import copy
import gc
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from corpus import CorpusError, read_corpus
from torch import Tensor, nn

import surekern.nn
from surekern.bench.fully_connected.peers import runtime_session
from surekern.bench.workload import Target, Workload, measure

BERT, RESNET = "dslim/bert-base-NER", "microsoft/resnet-50"
MODELS = {
    BERT: "AutoModelForTokenClassification",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    RESNET: "AutoModelForImageClassification",
}
SHAPES = (1, 32), (1, 128), (8, 128)


def first_output(model: Any, x: Tensor) -> Tensor:
    """Return the logits, or else the hidden states. T5 is given its input to copy."""
    if model.config.is_encoder_decoder:
        return model(x, decoder_input_ids=model.prepare_decoder_input_ids_from_labels(x))[0]
    return model(x)[0]


def dynamically_quantised(model: nn.Module) -> nn.Module:
    """quantize_dynamic does not know GPT-2's Conv1D, so those become Linear first."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, transformers.Conv1D):
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(name, linear)
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


def accelerated(model: nn.Module) -> nn.Module:
    surekern.nn.accelerate(twin := copy.deepcopy(model))
    return twin


def with_bytes(make: Callable[[], nn.Module], x: Tensor) -> tuple[nn.Module, int]:
    """Make a model and call it. Count its tensors, and the arrays that it has come to hold."""
    first_output(make(), x)
    tracemalloc.start()
    first_output(model := make(), x)
    gc.collect()
    arrays = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return model, arrays + sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def in_onnx_runtime(model: Any, folder: Path) -> dict[str, Callable[[Tensor], Tensor]]:
    """Export BERT once, with ONNX Runtime's fused attention, and quantise that."""
    from onnx import TensorProto
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    files = {kind: folder / f"bert-{kind}.onnx" for kind in ("float", "int8", "uint8")}
    if not all(file.exists() for file in files.values()):
        folder.mkdir(parents=True, exist_ok=True)
        model, axes = copy.deepcopy(model), {"x": {0: "batch", 1: "tokens"}}
        example = torch.ones(2, 8, dtype=torch.long)
        torch.onnx.export(
            model, (example,), files["float"], input_names=["x"], dynamic_axes=axes, dynamo=False
        )
        optimize_model(str(files["float"]), opt_level=0).save_model_to_file(str(files["float"]))
        for kind, weights in ("int8", QuantType.QInt8), ("uint8", QuantType.QUInt8):
            options = {"DefaultTensorType": TensorProto.FLOAT}
            quantize_dynamic(
                files["float"],
                files[kind],
                ["MatMul", "Attention"],
                weight_type=weights,
                extra_options=options,
            )

    def run(session: Any, x: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    return {f"ORT {k}": partial(run, runtime_session(str(file))) for k, file in files.items()}


def inputs_for(name: str, options: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return real inputs to compare outputs on, one at a time, and inputs to time."""
    if name == RESNET:
        with np.load(options.photos) as file:
            photos = file["images"]
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        pixels = (torch.tensor(photos) / 255 - mean) / deviation
        samples = list(pixels.permute(0, 3, 1, 2).contiguous().split(1))
        return samples, samples[:1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [" ".join(each.words) for each in read_corpus(options.sentences)[: options.count]]
    samples = [torch.tensor([tokenizer(text, truncation=True).input_ids]) for text in texts]
    stream = torch.cat(samples, 1)[0].numpy()
    shapes = SHAPES if name == BERT else SHAPES[:2]
    return samples, [torch.tensor(np.resize(stream, shape)) for shape in shapes]


def compare(name: str, options: Any) -> None:
    model = getattr(transformers, MODELS[name]).from_pretrained(name).eval()
    (samples, timed), sides, sizes = inputs_for(name, options), {}, {}
    for side, make in {
        "PyTorch": lambda: model,
        "accelerate": lambda: accelerated(model),
        "freeze": lambda: surekern.nn.freeze(model),
        "freeze, int8": lambda: surekern.nn.freeze(model, int8=True),
    }.items():
        made, sizes[side] = with_bytes(make, samples[0])
        sides[side] = partial(first_output, made)
    sides["quantize_dynamic"] = partial(first_output, dynamically_quantised(model))
    if name == BERT:
        sides |= in_onnx_runtime(model, options.folder)

    totals = {side: torch.zeros(4, dtype=torch.float64) for side in sides}
    for x in samples:
        outputs = {side: run(x).double() for side, run in sides.items()}
        expected = outputs["PyTorch"]
        for side, y in outputs.items():
            changed = y.argmax(-1) != expected.argmax(-1)
            squares = (y - expected).square().sum(), expected.square().sum()
            totals[side] += torch.tensor([*squares, changed.sum(), changed.numel()])
    times = []
    for x in timed:
        jobs = {side: partial(run, x) for side, run in sides.items()}
        work = Workload(Target(name, None, None, 0), "", False, lambda: None, lambda _: None, jobs)
        times.append(measure(work, []).peers_us)

    shapes = "".join(f"{', '.join(map(str, x.shape[:2])) + ' ms':>18}" for x in timed)
    print(f"\n{name}\n{'':16}{shapes}    MiB    error  top choice changed")
    for side, (error, size, changed, choices) in totals.items():
        speeds = "".join(f"{t[side] / 1e3:11.1f} {t['PyTorch'] / t[side]:5.2f}x" for t in times)
        held = f"{sizes[side] / 2**20:.0f}" if side in sizes else ""
        agreement = f"{(error / size).sqrt():8.1e}  {changed:.0f} of {choices:.0f}"
        print(f"{side:16}{speeds} {held:>6} {agreement}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", type=Path, help="CoNLL-U, or a word and a tag on each line")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    parser.add_argument("--count", type=int, default=300, help="sentences to compare outputs on")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="keeps the ONNX files")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    # PyTorch's quantisation and its tracing exporter are deprecated.
    warnings.simplefilter("ignore")
    try:
        with torch.no_grad():
            for name in options.models:
                compare(name, options)
    except CorpusError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
