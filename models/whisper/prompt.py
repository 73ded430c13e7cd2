"""Whisper's control tokens, and the prompt made of them."""

from typing import Any

END, START, NO_TIMESTAMPS = "<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"
EARLIER_TEXT = "<|startofprev|>"
TASKS = {"translate": "<|translate|>", "transcribe": "<|transcribe|>"}
_WHISPER_CODES = {"fil": "tl", "jv": "jw"}  # Where Whisper's code is not the standard one.


def language_token(language: str) -> str:
    return f"<|{_WHISPER_CODES.get(language, language)}|>"


def timestamp_token(seconds: float) -> str:
    return f"<|{seconds:.2f}|>"


def is_english_only(generation: Any) -> bool:
    """As `openai/whisper-tiny.en` is: its prompt names neither language nor task."""
    return not getattr(generation, "lang_to_id", None)


def prompts_by_language(generation: Any) -> dict[str, list[int]]:
    """`generation` is a model's GenerationConfig."""
    start, last = generation.decoder_start_token_id, generation.no_timestamps_token_id
    if is_english_only(generation):
        return {"en": [start, last]}
    prompts = {
        token[2:-2]: [start, number, generation.task_to_id["transcribe"], last]
        for token, number in generation.lang_to_id.items()
    }
    return prompts | {
        code: prompts[alias] for code, alias in _WHISPER_CODES.items() if alias in prompts
    }
