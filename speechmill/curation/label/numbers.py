"""Finds out how a label's numbers were said, since digits do not tell.

A corpus that spells numbers out gives each its usual reading. For 2287, that would teach a model to
write "two thousand two hundred" where it hears "two two".
"""

import numpy as np

from speechmill.modeling.recogniser import Recogniser
from speechmill.text.numbers.spoken import find, pieces

_MOST_WAYS = 12
_MARGIN = 2.0  # In nats, by which another reading must beat the usual one.


def with_unusual_numbers_spelt(
    text: str, language: str, waveform: np.ndarray, model: Recogniser
) -> str:
    """A number that was said in the usual way keeps its digits."""
    parts = [*pieces(text, language)]
    if not (doubtful := [at for at, ways in enumerate(parts) if ways[1:]]):
        return text
    clip, said = model.encode([waveform]), [ways[0] for ways in parts]
    spans = [(start, end) for start, end, ways in find(text, language) if ways[1:]]
    for at, (start, end) in reversed([*zip(doubtful, spans, strict=True)]):
        ways = parts[at][:_MOST_WAYS]
        texts = ("".join([*said[:at], way, *said[at + 1 :]]) for way in ways)
        scores = np.array([clip.likelihoods([one], [language])[0].total for one in texts])
        if scores.max() > scores[0] + _MARGIN:
            said[at] = ways[scores.argmax()]
            before, after = " " * text[:start][-1:].isalnum(), " " * text[end : end + 1].isalnum()
            text = text[:start] + before + said[at] + after + text[end:]
    return text
