"""Print tokens per second beside llama.cpp's, as a Markdown table.

    python tests/benchmarks/compare.py LLAMA_BENCH MODEL.gguf ...

The two take turns, so that both meet the same machine. Figures are medians over the rounds; llama.cpp's is the better
of flash attention off and on. Ours go through the public API and include sampling, which llama-bench leaves out.
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import median

from fireside_engine import Engine, benchmark


def llama_bench(program, model, test, threads):
    """Tokens per second with flash attention off and on."""
    count, _, depth = test[2:].partition("@")
    prompt, reply = (count, "0") if test.startswith("pp") else ("0", count)
    options = ["-p", prompt, "-n", reply, "-d", depth or "0", "-t", str(threads), "-fa", "0,1", "-r", "1", "-o", "json"]
    output = subprocess.run([program, "-m", model, *options], check=True, capture_output=True).stdout
    return [run["avg_ts"] for run in json.loads(output)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--tests", default="pp512,tg128", help="such as pp4096,tg128@4096")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Model | Test | Fireside | llama.cpp | Ratio |\n|---|---|---:|---:|---:|")
    for model in options.models:
        for test in options.tests.split(","):
            context = sum(map(int, test[2:].split("@"))) + 1
            ours, theirs = [], []
            with Engine(model, context_size=context, threads=options.threads, device="cpu") as engine:
                for _ in range(options.rounds):
                    ours += benchmark(engine, test, repeats=1)
                    theirs.append(llama_bench(options.llama_bench, model, test, options.threads))
            own, other = median(ours), max(map(median, zip(*theirs, strict=True)))
            print(f"| {model.stem} | {test} | {own:.1f} | {other:.1f} | {own / other:.2f} |", flush=True)


if __name__ == "__main__":
    main()
