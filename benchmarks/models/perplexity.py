"""Prints a model's perplexity in each weight format, on the language reference that comes with Python.

python benchmarks/models/perplexity.py MODEL [--device cuda] [--checkpoints DIR] [--only-calibrated]

The calibrated rows are of what `despina quantize` writes with no flag but the format, so on the model's own text.
"""

import argparse
import hashlib
import platform
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from despina import models, ops

WINDOWS, WINDOW = 4, 1024
TOPICS = ("objects", "execmodel", "exceptions", "import", "truth", "calls")
CALIBRATED = ("nvfp4", "mxfp4", "int4")


def log_probabilities(model, windows):
    with torch.no_grad():
        return model(windows, use_cache=False).logits[:, :-1].float().log_softmax(-1)


def variants(arguments, folder):
    """The name of each row, with its model."""
    yield "BF16", models.load(arguments.model, device=arguments.device)
    for format in () if arguments.only_calibrated else ops.FORMATS:
        yield format, models.load(arguments.model, format, device=arguments.device)
    for format in CALIBRATED:
        if not (folder / format).exists():
            models.quantize_checkpoint(arguments.model, folder / format, format, device=arguments.device, measure=False)
        yield f"{format}, calibrated", models.load(folder / format, device=arguments.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checkpoints", type=Path, help="keep the calibrated ones here, and use those that are here")
    parser.add_argument("--only-calibrated", action="store_true", help="leave out the rows that are rounded to nearest")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = " ".join(" ".join(topics[name] for name in TOPICS).split())
    tokens = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][0, : WINDOWS * WINDOW]
    windows = tokens.reshape(WINDOWS, WINDOW).to(arguments.device)
    print(f"Python {platform.python_version()}, text {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    print("| Weights | MB | Perplexity | KL divergence |")
    original = None
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in variants(arguments, arguments.checkpoints or Path(scratch)):
            predicted = log_probabilities(model, windows)
            original = predicted if original is None else original
            perplexity = (-predicted.gather(-1, windows[:, 1:, None]).mean()).exp()
            divergence = sum((p.exp() * (p - q)).sum(-1).mean() for p, q in zip(original, predicted)) / WINDOWS
            size = models.report(model).bytes_after / 1e6
            print(f"| {name} | {size:.0f} | {perplexity:.2f} | {divergence:.3f} |", flush=True)


if __name__ == "__main__":
    main()
