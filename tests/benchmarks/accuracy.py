"""Print perplexity and the distance of logits beside llama.cpp's, as a Markdown table.

    python tests/benchmarks/accuracy.py LLAMA_PERPLEXITY TEXT MODEL.gguf ...

llama-perplexity cuts the text into chunks and scores the second half of each. We take its tokens and do the same.
Distances are relative L2, the median over positions, between logits with their mean taken off. Float32 is the
reference back end on the dequantised weights.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from fireside_engine import Engine


def run_llama(program, text, model, context=512, chunks=8):
    """Its perplexity, its tokens [chunk, context], and the first chunk's log probabilities [scored, vocabulary]."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "logits"
        options = ["-c", context, "-b", context, "--chunks", chunks, "--save-all-logits", saved]
        for _ in range(5):  # on a busy machine it may exit before its log is flushed
            command = [program, "-m", model, "-f", text, *map(str, options)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr):
                break
        else:
            raise RuntimeError(done.stderr[-2000:])
        with saved.open("rb") as file:
            _, _, context, vocabulary, chunks = np.fromfile(file, np.int32, 5)
            tokens = np.fromfile(file, np.int32, chunks * context).reshape(chunks, context)
            row = np.dtype([("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
            rows = np.fromfile(file, row, context - 1 - context // 2)
    return float(found[1]), tokens, rows["steps"][:, :vocabulary] * rows["scale"][:, None] + rows["lowest"][:, None]


def scored(engine, tokens):
    """Log probabilities of the positions that llama-perplexity scores. Each chunk starts with BOS, if one is used."""
    first = engine.tokenizer.bos if engine.tokenizer.add_bos else tokens[0]
    logits = engine.logits([first, *tokens[1:]])[len(tokens) // 2 : -1]
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def distance(got, want):
    """llama-perplexity saves nothing below 16 under the best, so that floor applies to all."""
    got, want = (np.maximum(each, each.max(axis=1, keepdims=True) - 16) for each in (got, want))
    got, want = (each - each.mean(axis=1, keepdims=True) for each in (got, want))
    return float(np.median(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_perplexity")
    parser.add_argument("text")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=8)
    options = parser.parse_args()
    print("| Model | Perplexity | llama.cpp's | Ours to float32 | llama.cpp to float32 | Ours to llama.cpp |")
    print("|---|---:|---:|---:|---:|---:|")
    for model in options.models:
        perplexity, chunks, theirs = run_llama(
            options.llama_perplexity, options.text, model, options.context, options.chunks
        )
        losses = []
        with Engine(model, context_size=options.context, device="cpu") as engine:
            for tokens in chunks[::-1]:
                ours = scored(engine, tokens)
                losses.append(-ours[np.arange(len(ours)), tokens[-len(ours) :]].mean())
        with Engine(model, context_size=options.context, device="reference") as engine:
            exact = scored(engine, chunks[0])
        distances = " | ".join(f"{distance(*pair):.4f}" for pair in ((ours, exact), (theirs, exact), (ours, theirs)))
        print(f"| {model.stem} | {np.exp(np.mean(losses)):.3f} | {perplexity:.3f} | {distances} |", flush=True)


if __name__ == "__main__":
    main()
