"""Real weights: SmolLM2-135M-Instruct from the Hub, converted by us."""

import inspect
import json

import numpy as np
import pytest

from engine_helpers import GREEDY, cold, error, reply, request
from fireside_engine import Engine, Request, Sampling, convert_safetensors

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def engine(folder, tmp_path_factory):
    convert_safetensors(folder, path := tmp_path_factory.mktemp("smol") / "smol.gguf", "Q4_0")
    with Engine(path, context_size=8192) as loaded:
        yield loaded


def ask(engine, question):
    return engine.chat_prompt([{"role": "user", "content": question}])


def test_logits_match_transformers(folder, tmp_path):
    import torch
    import transformers

    convert_safetensors(folder, tmp_path / "smol.gguf", "F16")
    chat = [{"role": "user", "content": f"What does this do?\n\n{json.__doc__[:900]}"}]
    tokens = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens["input_ids"]])).logits[0].numpy()
    for device, tolerance in (("cpu", 1e-2), ("reference", 1e-4)):
        with Engine(tmp_path / "smol.gguf", device=device) as engine:
            assert engine.chat_prompt(chat) == tokens["input_ids"]
            assert error(engine.logits(tokens["input_ids"]), expected) < tolerance


def test_it_answers_and_ends(engine):
    (answer,) = engine.complete([Request(ask(engine, "What is the capital of France?"), 80, sampling=GREEDY)])
    assert ("Paris" in answer.text, answer.finish) == (True, "end")


def test_a_7000_token_prompt_gives_the_same_reply_at_any_batch_size(engine):
    prompt, replies = engine.tokenizer.encode(inspect.getsource(inspect))[:7000], []
    for engine.batch_size in (7, 2048, 512):
        replies.append(cold(engine, prompt, 16))
    assert len(prompt) == 7000
    assert replies[0].choices == replies[1].choices == replies[2].choices


def test_a_sum_gets_the_same_reply_alone_and_among_eight(engine):
    prompt = engine.completion_prompt("20+20=")
    alone = cold(engine, prompt, 24, GREEDY)
    engine.clear_cache()
    others = [request(ask(engine, f"Count to {number}. " * number), 5 * number) for number in range(1, 8)]
    among = engine.complete([*others[:3], request(prompt, 24, GREEDY), *others[3:]])[3]
    assert (among.text, among.choices) == (alone.text, alone.choices)


def test_a_penalised_reply_is_the_same_cold_and_cached_and_differs_from_a_plain_one(engine):
    prompt = ask(engine, "Repeat this sentence: the quick brown fox jumps over the lazy dog.")
    penalised = Sampling(temperature=0, repeat_penalty=1.3)
    first, second = cold(engine, prompt, 24, penalised), reply(engine, prompt, 24, penalised)
    assert (first.cached_tokens, second.cached_tokens) == (0, len(prompt) - 1)
    assert np.array_equal(first.tokens, second.tokens)
    assert first.tokens != reply(engine, prompt, 24, GREEDY).tokens
