"""What old or foreign conversions leave out of their metadata. Each repair tells the user what it inferred."""

from collections.abc import Iterator
from dataclasses import replace

from fireside_engine.models.source import Source

WINDOW = "attention.sliding_window"
# Models that were trained with a window and turn to nonsense past it, but whose files may not name it.
_WINDOWED: tuple[tuple[str, str, int, dict[str, float]], ...] = (
    ("phi3", "Phi-3 with a 4K context", 2047, {"context_length": 4096}),
    ("gemma2", "Gemma 2", 4096, {}),
    ("llama", "Phi-3 with a 4K context", 2047, {"context_length": 4096, "embedding_length": 3072, "block_count": 32}),
    (
        "llama",
        "Mistral 7B v0.1",
        4096,
        {"context_length": 32768, "feed_forward_length": 14336, "block_count": 32, "rope.freq_base": 10000},
    ),
)


def repair(model: Source) -> Source:
    metadata = dict(model.metadata)
    for changes, note in _repairs(model):
        metadata |= {f"{model.family}.{key}": value for key, value in changes.items()}
        model.notes.append(note)
    return replace(model, metadata=metadata)


def _repairs(model: Source) -> Iterator[tuple[dict[str, float], str]]:
    for family, name, window, marks in _WINDOWED:
        unnamed = model.family == family and model.raw(WINDOW) is None and not model.integer("expert_count", 0)
        if unnamed and all(model.number(key, 0) == value for key, value in marks.items()):
            yield (
                {WINDOW: window},
                f"The file names no sliding window. That of {name}, {window:,} tokens, was inferred.",
            )

    if model.raw("rope.freq_base") is None:
        if model.family == "gemma3" and (base := model.number("rope.global.freq_base", 0)):
            changes = {"rope.freq_base": base, "rope.freq_base_swa": model.number("rope.local.freq_base", 10000)}
            note = "This is Ollama's form of Gemma 3. Its limit on logits, which Gemma 3 does not have, was left aside."
            yield changes | {"final_logit_softcapping": 0}, note
        elif model.family not in ("llama", "phi2", "phi3", "gemma2"):  # these were trained with the default
            yield {}, "The file names no base for its rotary positions, so the usual 10,000 was inferred."

    original = model.integer("rope.scaling.original_context_length", 0)
    unscaled = not model.has("rope_factors_long") and not model.number("rope.scaling.factor", 0)
    if model.family == "phi3" and unscaled and 0 < original < model.trained_context:
        note = f"This old conversion lacks the factors for long contexts, so it works only up to {original:,} tokens."
        yield {"context_length": original}, note
