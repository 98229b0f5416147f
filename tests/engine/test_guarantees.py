"""The five guarantees of docs/guarantees.md, through the public API."""

from itertools import pairwise

import numpy as np
import pytest

from engine_helpers import GREEDY, cold, drain, error, random_tokens, reply, request, transformers_twin
from fireside_engine import ContextOverflow, Engine, Reading, Request, Sampling
from tiny import FAMILY_KEYS, VOCABULARY, write_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


# 1. The whole context works


@pytest.mark.parametrize("key", [2047, None])
def test_phi3_matches_transformers_at_all_4096_positions(path, key):
    write_model(path, "phi3", "F32", 4096, keys={"attention.sliding_window": key})
    tokens = random_tokens(4096)
    expected = transformers_twin(path, "phi3", {"sliding_window": 2047, "max_position_embeddings": 4096})(tokens)
    for device, tolerance in (("cpu", 1e-2), ("reference", 1e-4)):
        with Engine(path, context_size=4096, device=device) as engine:
            assert error(engine.logits(tokens), expected) < tolerance
            assert any("inferred" in note for note in engine.info.notes) == (key is None)


@pytest.mark.parametrize(("key", "sees"), [(8, 8), (32, 32), (33, 33), (0, 300)])
def test_a_window_is_exactly_as_many_keys_as_the_file_says(path, key, sees):
    write_model(path, "phi3", "F32", 4096, keys={"attention.sliding_window": key, "block_count": 1})
    tokens = random_tokens(300)
    with Engine(path) as engine:
        changed = (engine.logits(tokens) != engine.logits([tokens[0] + 1, *tokens[1:]])).any(axis=1)
    assert changed.nonzero()[0].tolist() == list(range(sees))


def test_pages_that_fall_out_of_the_window_are_freed(path):
    with Engine(write_model(path, "phi3", context=4096), context_size=4096, batch_size=64) as engine:
        engine.submit(request(random_tokens(3000), 200))
        held = []
        while engine.busy:
            engine.step()
            held.append(engine._cache.pools[0].running)
    assert 0 < max(held) <= 3  # a window of 40 touches at most three pages of 32


def test_a_prompt_longer_than_the_context_leaves_no_trace(path):
    with Engine(write_model(path), context_size=64) as engine:
        short, long = request(random_tokens(10)), request(random_tokens(65, seed=1))
        before = engine.complete([short])[0]
        for attempt in (engine.submit, engine.stream, lambda each: engine.complete([short, each])):
            with pytest.raises(ContextOverflow, match=r"\b65\b.*\b64\b") as raised:
                attempt(long)
            assert (raised.value.prompt_tokens, raised.value.context_size, engine.busy) == (65, 64, False)
        assert engine.complete([short])[0].choices == before.choices
        assert engine._cache.leaks() == 0


# 2. Batched equals single


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "F16"), ("llama", "Q4_0"), *((family, "Q8_0") for family in FAMILY_KEYS)]
)
def test_batched_chunked_resumed_and_edited_runs_equal_a_cold_one(path, family, kind):
    base = random_tokens(330)
    prompts = [
        base[:300],
        base[:3],
        random_tokens(77, seed=1),
        base[:300],
        base,
        base[:290] + [7] * 9,
        base[:5] + [9] * 60,
    ]
    with Engine(write_model(path, family, kind), threads=1) as engine:
        expected, logits = [cold(engine, prompt).choices for prompt in prompts], engine.logits(base)
        for engine.batch_size, engine.threads in ((512, 2), (1, 1), (7, 3), (130, 2)):
            assert np.array_equal(engine.logits(base), logits)
            engine.clear_cache()
            assert [each.choices for each in engine.complete([request(prompt) for prompt in prompts])] == expected
            assert [reply(engine, prompt).choices for prompt in prompts] == expected
        assert engine._cache.leaks() == 0


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_several_replies_read_their_prompt_once_and_share_its_pages(path, family):
    with Engine(write_model(path, family), batch_size=64) as engine:
        requests = [request(random_tokens(321), 20, Sampling(temperature=1.0, seed=seed)) for seed in range(8)]
        ids = [engine.submit(each) for each in requests]
        for _ in range(10):
            engine.step()
        assert engine._cache.pools[0].used == 10 + 8
        replies = drain(engine)
    assert [replies[each].cached_tokens for each in ids] == [0] + [320] * 7
    assert len({tuple(each.tokens) for each in replies.values()}) == 8


# 3. Penalties see the prompt


@pytest.mark.parametrize("penalty", [{"repeat_penalty": 50.0}, {"presence_penalty": 50.0}, {"frequency_penalty": 50.0}])
def test_penalties_count_prompt_and_reply_cached_or_not(path, penalty):
    with Engine(write_model(path)) as engine:
        prompt = list(range(1, 200))
        sampling = Sampling(temperature=0, penalty_window=-1, **penalty)
        uncached, cached = cold(engine, prompt, 12, sampling), reply(engine, prompt, 12, sampling)
        assert (uncached.cached_tokens, cached.cached_tokens) == (0, 198)
        assert uncached.tokens == cached.tokens
        assert len(set(prompt + cached.tokens)) == len(prompt) + 12
        assert set(reply(engine, prompt, 12, GREEDY).tokens) & set(prompt)


def test_token_0_is_not_penalised_unless_it_occurred(path):
    favours_0 = {"output.bias": np.eye(VOCABULARY)[0] * 20}
    with Engine(write_model(path, "phi2", tensors=favours_0)) as engine:
        first, second = reply(engine, [5, 6], 2, Sampling(temperature=0, presence_penalty=100.0)).tokens
    assert first == 0 != second


# 4. Any prompt that fits, works


def test_batch_size_changes_nothing_up_to_a_full_context(path):
    with Engine(write_model(path, context=2048), context_size=2048) as engine:
        tokens, replies = random_tokens(2048), []
        for engine.batch_size in (1, 7, 512, 2047, 4096):
            replies.append((cold(engine, tokens[:-5], None), reply(engine, tokens, None)))
    for nearly_full, full in replies:
        assert (nearly_full.choices, full.choices) == (replies[0][0].choices, replies[0][1].choices)
        assert (len(nearly_full.tokens), nearly_full.finish, len(full.tokens), full.finish) == (
            5,
            "length",
            1,
            "length",
        )


@pytest.mark.parametrize("speculate", [False, True])
def test_a_reply_that_crosses_longropes_threshold_equals_a_cold_run(path, speculate):
    factors = {"rope_factors_short.weight": np.linspace(1, 2, 8), "rope_factors_long.weight": np.linspace(1, 30, 8)}
    keys = {"rope.scaling.original_context_length": 50, "attention.sliding_window": 0}
    write_model(path, "phi3", keys=keys, tensors=factors)
    with Engine(path, speculate=speculate) as engine, Engine(path, context_size=50) as small:
        prompt = random_tokens(8) * 5
        engine.submit(request(prompt, 20, GREEDY))
        events = []
        while engine.busy:
            events += engine.step()
        tokens = prompt + events[-1].tokens
        assert Reading(1, 51, 51) in events
        for length, choice in enumerate(events[-1].choices, len(prompt)):
            assert cold(engine, tokens[:length], 1, GREEDY).choices == (choice,)
        assert np.array_equal(engine.logits(tokens[:50]), small.logits(tokens[:50]))
        assert not np.array_equal(engine.logits(tokens[:51])[:50], small.logits(tokens[:50]))


# 5. Special tokens are the user's choice, and replies end


def scripted(path, text, template):
    """A Phi-2 that follows each character of `text` with the next one, whatever came before."""
    codes = np.random.default_rng(0).standard_normal((VOCABULARY, 64))
    output = np.zeros_like(codes)
    for token, following in pairwise(text):
        output[following] += codes[token]
    silent = [f"blk.{layer}.{name}" for layer in range(2) for name in ("attn_output", "ffn_down")]
    tensors = {f"{name}.weight": np.zeros((64, 96 if "ffn" in name else 64)) for name in silent}
    tensors |= {"token_embd.weight": codes, "output.weight": output}
    return write_model(path, "phi2", template=template, tensors=tensors)


def test_a_reply_ends_at_a_marker_of_ordinary_tokens_and_shows_it_only_on_request(path):
    template = "{% for m in messages %}#{{ m.role }}:{{ m.content }}[/X]{% endfor %}#assistant:"
    with Engine(scripted(path, b":Ok[/X]more", template)) as engine:
        prompt = engine.chat_prompt([{"role": "user", "content": "Hi"}])
        for show, text in ((False, "Ok"), (True, "Ok[/X]")):
            asked = Request(prompt, 20, show_special=show, sampling=GREEDY)
            (answer,) = engine.complete([asked])
            assert (answer.text, answer.finish) == (text, "end")
            assert "".join(piece.text for piece in engine.stream(asked)) == text


def test_control_tokens_are_text_in_a_message_and_parsed_in_a_raw_prompt(path):
    with Engine(write_model(path)) as engine:
        end = engine.tokenizer.eos
        assert engine.chat_prompt([{"role": "user", "content": "What is <|im_end|>?"}]).count(end) == 1
        assert engine.completion_prompt("a<|im_end|>") == [ord("a"), end]
