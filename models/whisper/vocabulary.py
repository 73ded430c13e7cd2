"""Writes a Whisper tokenizer that has the corpus's scripts and languages."""

from itertools import chain
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, WhisperTokenizer

from speechmill.base.errors import UserError
from speechmill.modeling.preparation import Texts
from speechmill.text.byte_bpe import train_byte_bpe
from speechmill.text.tokenizers import control_id, extend_bpe

from .options import POSITIONS_PER_SECOND
from .prompt import (
    EARLIER_TEXT,
    END,
    NO_TIMESTAMPS,
    START,
    TASKS,
    is_english_only,
    language_token,
    timestamp_token,
)


def load_generation(folder: Path) -> Any:
    saved = (folder / "generation_config.json").exists()
    generation = GenerationConfig.from_pretrained(folder) if saved else None
    if not hasattr(generation, "no_timestamps_token_id"):
        raise UserError(
            f"{folder} has no generation_config.json that names Whisper's control tokens. "
            "Copy the one of the openai/whisper model that it was made from."
        )
    return generation


def train_vocabulary(texts: Texts, size: int, timed_s: int | None) -> tuple[Any, Any]:
    """A WhisperTokenizer and its GenerationConfig, with timestamps up to any `timed_s`."""
    blank = WhisperTokenizer(add_prefix_space=True).backend_tokenizer
    pieces = train_byte_bpe(blank, chain.from_iterable(texts.values()), size)
    languages = [*map(language_token, texts)]
    controls = [
        END,
        START,
        *languages,
        *TASKS.values(),
        *[EARLIER_TEXT] * bool(timed_s),
        NO_TIMESTAMPS,
    ]
    tokenizer = WhisperTokenizer(**pieces, add_prefix_space=True, extra_special_tokens=controls)
    if timed_s:
        positions = range(timed_s * POSITIONS_PER_SECOND + 1)
        tokenizer.add_tokens([timestamp_token(n / POSITIONS_PER_SECOND) for n in positions])
    number = {token: control_id(tokenizer.backend_tokenizer, token) for token in controls}
    generation = GenerationConfig(
        **{f"{name}_token_id": number[END] for name in ("bos", "eos", "pad")},
        decoder_start_token_id=number[START],
        no_timestamps_token_id=number[NO_TIMESTAMPS],
        lang_to_id={token: number[token] for token in languages},
        task_to_id={task: number[token] for task, token in TASKS.items()},
        is_multilingual=True,
        return_timestamps=False,
    )
    return tokenizer, generation


def extend_vocabulary(folder: Path, texts: Texts, new_tokens: int, out: Path) -> tuple[Any, Any]:
    """The same, from a pretrained model's. `out` is scratch space."""
    generation = load_generation(folder)
    if is_english_only(generation) and (others := sorted(texts.keys() - {"en"})):
        raise UserError(
            f"pretrained: this Whisper knows only English, and the corpus has {', '.join(others)}. "
            "Name a multilingual one, without .en."
        )
    # Whisper starts a transcript with a space.
    tokenizer = WhisperTokenizer.from_pretrained(folder, add_prefix_space=True)
    size = len(tokenizer)
    if new_tokens:
        sentences = chain.from_iterable(texts.values())
        tokenizer.save_pretrained(out)
        extended = extend_bpe(tokenizer.backend_tokenizer, sentences, new_tokens)
        extended.save(str(out / "tokenizer.json"))
        tokenizer = WhisperTokenizer.from_pretrained(out)
    if len(tokenizer) > size:
        # Stock `generate` takes the new ids for timestamps, until the export numbers them anew.
        generation.force_unique_generate_call = True
    if not is_english_only(generation):
        lacking = [t for t in map(language_token, texts) if t not in generation.lang_to_id]
        tokenizer.add_tokens(lacking, special_tokens=True)
        generation.lang_to_id |= {t: tokenizer.convert_tokens_to_ids(t) for t in lacking}
    # The corpus now decides what is written, and may have quotes, or a lone space first.
    generation.suppress_tokens = generation.begin_suppress_tokens = None
    generation.forced_decoder_ids = None
    return tokenizer, generation
