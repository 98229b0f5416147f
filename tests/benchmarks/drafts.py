"""Print what speculation gains or costs on a real model, as a Markdown table.

    python tests/benchmarks/drafts.py MODEL.gguf ...

Each task is answered with and without it, in turns. The replies must be the same. Figures are medians.
"""

import inspect
import itertools
import statistics
import sys
import textwrap
from pathlib import Path

from fireside_engine import Engine, Request, Sampling

LETTER = """Dear neighbours,

The water in our building will be turned off on Tuesday from nine in the morning until about three in the afternoon, \
because the main pipe in the cellar has to be replaced. Please fill a few bottles the evening before, and do not start \
a washing machine or a dishwasher that morning. The plumbers will need to enter the flats on the ground floor, so if \
you live there and will be away on Tuesday, leave a key with the caretaker. When the water comes back it may be brown \
for a minute or two. Let it run until it is clear before you drink it. We are sorry for the trouble, and we thank you \
for your patience."""
CODE = textwrap.dedent(inspect.getsource(textwrap.TextWrapper._handle_long_word))
TASKS = {
    "Rewrite": f"Repeat this letter with Tuesday changed to Friday, and change nothing else.\n\n{LETTER}",
    "Code edit": f"Rename cur_line to line in this function, and give the whole function.\n\n```python\n{CODE}```",
    "Fresh prose": "Write a long story about a lighthouse keeper who finds a map.",
}


def main(paths):
    print("| Model | Task | Temperature | Plain | Speculating | Ratio |\n|---|---|---:|---:|---:|---:|")
    for path in paths:
        with Engine(path, device="cpu") as plain, Engine(path, device="cpu", speculate=True) as guessing:
            for (name, text), temperature in itertools.product(TASKS.items(), (0, 0.7)):
                prompt, pairs = plain.chat_prompt([{"role": "user", "content": text}]), []
                for seed in range(5 if temperature else 3):
                    request = Request(prompt, max_tokens=200, sampling=Sampling(temperature, seed=seed))
                    one, other = (engine.complete([request])[0] for engine in (plain, guessing))
                    assert one.tokens == other.tokens
                    pairs.append((one.tokens_per_second, other.tokens_per_second))
                without, within = map(statistics.median, zip(*pairs, strict=True))
                ratio = statistics.median(fast / slow for slow, fast in pairs)
                figures = f"{temperature} | {without:.1f} | {within:.1f} | {ratio:.2f}"
                print(f"| {Path(path).stem} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
