"""Writes the tokenizer's folder: the vocabulary, the prompt's tokens and the window."""

import math
import os
import sys
from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError
from speechmill.base.startup import large_imports
from speechmill.modeling.preparation import Preparation, Texts
from speechmill.modeling.pretrained import describe_pretrained
from speechmill.params.entry import ModelSettings
from speechmill.text.tokenizers import Measure

from .options import MODEL_TYPE, POSITIONS_PER_SECOND, Options
from .prompt import prompts_by_language

if "torch" not in sys.modules:  # The `tokenizer` stage imports this file alone.
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # "PyTorch was not found."
with large_imports(without=["torch"]):
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperProcessor

    from .vocabulary import extend_vocabulary, train_vocabulary


def new_config(options: Options, **settings: Any) -> WhisperConfig:
    stack = {
        "layers": options.layers,
        "attention_heads": options.heads,
        "ffn_dim": options.feed_forward,
    }
    shape: dict[str, Any] = {
        f"{s}_{k}": v for s in ("encoder", "decoder") for k, v in stack.items()
    }
    return WhisperConfig(num_mel_bins=options.mel_bins, d_model=options.width, **shape, **settings)


def _original(settings: ModelSettings) -> tuple[Path | None, Any, int]:
    """The pretrained model's folder if there is one, the configuration, and its window."""
    if settings.pretrained:
        folder, described = describe_pretrained(settings.pretrained, MODEL_TYPE)
        config = WhisperConfig.from_dict(described)
    else:
        folder, config = None, new_config(Options.model_validate(settings.model))
    return folder, config, config.max_source_positions // POSITIONS_PER_SECOND


class WhisperTokenizerWriter(Preparation):
    @classmethod
    def fit_to_corpus(cls, settings: ModelSettings, *, longest_s: float) -> ModelSettings:
        if settings.model.get("window") != "longest":
            return settings
        window = min(longest_s, _original(settings)[2])
        return settings.model_copy(update={"model": settings.model | {"window": window}})

    @classmethod
    def write_tokenizer(cls, settings: ModelSettings, texts: Texts, out: Path) -> Measure:
        folder, config, widest = _original(settings)
        options = Options.model_validate(settings.model)
        asked = options.window
        window = math.ceil(asked) if isinstance(asked, float) else widest  # The extractor's unit.
        if window > widest:
            raise UserError(f"model.window: this model hears at most {widest} s, not {asked:g}.")
        if folder:
            new_tokens = settings.tokenizer.new_tokens
            tokenizer, generation = extend_vocabulary(folder, texts, new_tokens, out)
        else:
            timed_s = window if options.timestamp_share else None
            tokenizer, generation = train_vocabulary(texts, settings.tokenizer.vocab_size, timed_s)
        generation.max_length = config.max_target_positions
        generation.save_pretrained(out)
        extractor = WhisperFeatureExtractor(config.num_mel_bins, chunk_length=window)
        WhisperProcessor(extractor, tokenizer).save_pretrained(out)
        prompt = next(iter(prompts_by_language(generation).values()))
        return Measure(len(prompt), max_sequence=config.max_target_positions, max_duration_s=window)
