"""Turns frame log-probabilities into text: the best path, or beam search with a language model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from speechmill.base.errors import UserError
from speechmill.base.files import read_json, write_json
from speechmill.runtimes import ctc_search
from speechmill.runtimes.bias import bias_of
from speechmill.text.terms import Terms

DECODING, ARPA = "decoding.json", "language_model.arpa.gz"
_PLAIN_ARPA = "language_model.arpa"  # In exports of earlier releases.
DECODING_FILES = (DECODING, ARPA, _PLAIN_ARPA)
# transformers takes the padding token for blank, and forgets any other space on loading.
BLANK, UNKNOWN, SPACE = "<pad>", "<unk>", "|"
_TOKENS_PER_FRAME, _BEAM_MARGIN = 10, 20.0


@dataclass(frozen=True)
class Search:
    beams: int = 1
    weight: float = 0.0  # Of the language model's log10 probabilities. At 0 there is no search.
    blank_penalty: float = 0.0  # Offsets the language model's liking for short texts.

    def flashlight_options(self, vocabulary_size: int) -> dict[str, Any]:
        return {
            "beam_size": self.beams,
            "beam_size_token": min(_TOKENS_PER_FRAME, vocabulary_size),
            "beam_threshold": _BEAM_MARGIN,
            "lm_weight": self.weight,
            "sil_score": 0.0,
            "log_add": True,
        }


def write_decoding(folder: Path, languages: Sequence[str], search: Search) -> None:
    write_json(folder / DECODING, {"format_version": 1, "languages": languages, **asdict(search)})


def read_decoding(folder: Path) -> tuple[list[str] | None, Search]:
    """The model's languages, which a model from elsewhere does not state, and its search."""
    if not (folder / DECODING).exists():
        return None, Search()
    values = read_json(folder / DECODING, format_version=1)
    return values["languages"], Search(values["beams"], values["weight"], values["blank_penalty"])


def language_model_in(folder: Path) -> Path:
    return folder / (_PLAIN_ARPA if (folder / _PLAIN_ARPA).exists() else ARPA)


def import_flashlight() -> tuple[Any, Any, Any]:
    try:
        from flashlight.lib.text import decoder, dictionary
        from flashlight.lib.text.decoder import kenlm
    except ImportError:
        raise UserError(
            "A language model needs flashlight-text: pip install flashlight-text. To do without, "
            f"set model.decoder to greedy, or the weight in an export's {DECODING} to 0."
        ) from None
    return decoder, dictionary, kenlm


class TextDecoder:
    def __init__(self, folder: Path, tokens: Sequence[str]) -> None:
        self._file, self._tokens = language_model_in(folder), (*tokens,)
        self._blank = tokens.index(BLANK)

    def __call__(self, log_probabilities: np.ndarray, search: Search, terms: Terms = ()) -> str:
        """Of one clip's [frames, vocabulary]."""
        if terms:
            bias = bias_of(terms, self._tokens, ctc_search.STRENGTH)
            weight, scores = search.weight, self._scores(log_probabilities, search)
            language = ctc_search.LanguageModel(self._language_model, weight) if weight else None
            ids = ctc_search.search_terms(scores, self._blank, search.beams, bias, language)
        elif search.weight:
            ids = [number for number, _ in groupby(self._search(log_probabilities, search))]
        else:
            ids = [number for number, _ in groupby(log_probabilities.argmax(1).tolist())]
        tokens = (self._tokens[number] for number in ids)
        text = "".join(token for token in tokens if token not in (BLANK, UNKNOWN))
        return " ".join(text.replace(SPACE, " ").split())

    @cached_property
    def _language_model(self) -> Any:
        _, dictionary, kenlm = import_flashlight()
        return kenlm.KenLM(str(self._file), dictionary.Dictionary(list(self._tokens)))

    def _scores(self, log_probabilities: np.ndarray, search: Search) -> np.ndarray:
        """flashlight reads raw memory, and finds no path through a NaN."""
        scores = np.nan_to_num(np.array(log_probabilities, np.float32, order="C"), neginf=-1e4)
        scores[:, self._blank] -= search.blank_penalty if search.weight else 0.0
        return scores

    def _search(self, log_probabilities: np.ndarray, search: Search) -> list[int]:
        decoder, scores = import_flashlight()[0], self._scores(log_probabilities, search)
        options = decoder.LexiconFreeDecoderOptions(
            **search.flashlight_options(len(self._tokens)), criterion_type=decoder.CriterionType.CTC
        )
        found = decoder.LexiconFreeDecoder(
            options, self._language_model, self._tokens.index(SPACE), self._blank, []
        ).decode(scores.ctypes.data, *scores.shape)
        return list(max(found, key=lambda hypothesis: hypothesis.score).tokens)
