"""Before and after: a model's errors against those of the pretrained model that it started from."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from speechmill.corpus.store import Utterance
from speechmill.evaluation.errors.intervals import compare, is_small_sample
from speechmill.evaluation.recognition.slices import Groups
from speechmill.evaluation.scoring import Counts, compared, count_errors, in_blocks
from speechmill.text.writing.rules import Rules


@dataclass(frozen=True)
class BaseModel:
    name: str
    texts: Mapping[int, str] = field(default_factory=dict)  # By row; none if it cannot transcribe.
    lacks: Sequence[str] = ()  # Languages.


def before_and_after(
    base: BaseModel,
    utterances: Sequence[Utterance],
    after: Counts,
    speakers: np.ndarray,
    languages: Groups,
    rules: Rules,
) -> dict[str, Any]:
    """On the utterances that both transcribed. docs/reference/evaluation.md describes the keys."""
    masks, blocks = [], []
    for block in in_blocks((u, base.texts.get(u.row)) for u in utterances):
        masks.append(np.array([text is not None for _, text in block]))
        shared = [(u, text) for u, text in block if text is not None]
        texts = (u.transcript for u, _ in shared), (text for _, text in shared)
        blocks.append(count_errors(*compared(*texts, (u.language for u, _ in shared), rules)))
    chosen, before = np.concatenate(masks), Counts.joined(blocks)
    about = {"name": base.name, "lacks": sorted(base.lacks), "utterances": int(chosen.sum())}
    if not chosen.any():
        return about
    after, speakers = after.take(chosen), speakers[chosen]

    def rates(among: np.ndarray | slice) -> dict[str, Any]:
        sides = {"before": before.summary(among), "after": after.summary(among)}
        return {side: {key: row[key] for key in ("wer", "cer")} for side, row in sides.items()}

    return {
        **about,
        **rates(slice(None)),
        "paired": {
            "wer": asdict(compare(after.word_errors, before.word_errors, after.words, speakers)),
            "cer": asdict(compare(after.char_errors, before.char_errors, after.chars, speakers)),
        },
        "small_sample": is_small_sample(speakers),
        "languages": dict(sorted((code, rates(among)) for code, among in languages.take(chosen))),
    }
