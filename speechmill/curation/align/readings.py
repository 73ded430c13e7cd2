"""Spells a text's words as they are spoken. Of the ways to say a number, the recording decides."""

from collections.abc import Sequence
from itertools import chain, islice, product

from rapidfuzz import fuzz

from speechmill.curation.align.frames import ANY, Frames
from speechmill.text.numbers.spoken import pieces

Spoken = list[list[int]]  # The tokens of each word that is said for one written word.
_MOST_WAYS = 32
_REACH_S = 3.0  # Around a phrase, for the speech of a number that was first read in another way.


def ways_to_say(word: str, language: str, frames: Frames) -> list[Spoken]:
    """The usual way first. A model that writes digits may also have written it as it stands."""
    texts = ["".join(way) for way in islice(product(*pieces(word, language)), _MOST_WAYS)]
    ways = [[frames.spell(said) for said in text.split()] for text in texts]
    written = [frames.spell(part) for part in word.split()] if texts != [word] else [[ANY]]
    return [way for way in [*ways, written] if [ANY] not in way] or ways[:1]


def as_heard(ways: Sequence[list[Spoken]], frames: Frames, start: int, stop: int) -> list[Spoken]:
    """For each word of a phrase found in these frames, the way most like what the model wrote."""
    reach = round(_REACH_S * frames.per_second)
    heard = frames.written(max(start - reach, 0), stop + reach)
    chosen = [options[0] for options in ways]
    for at, options in enumerate(ways):
        if len(options) > 1:
            # Its neighbours hold it in place, so that it does not match another number.
            before, after = chain(*chosen[max(at - 1, 0) : at]), chain(*chosen[at + 1 : at + 2])
            left, right = [*chain(*before)], [*chain(*after)]
            tried = [[*left, *chain(*way), *right] for way in options]
            # Between equal matches, the longer one explains more of the speech.
            scores = [(fuzz.partial_ratio(tokens, heard), len(tokens)) for tokens in tried]
            chosen[at] = options[scores.index(max(scores))]
    return chosen
