"""How badly a text fits a clip: as a whole, and in the one stretch that fits worst.

A few extra words hardly move the likelihood of a long text that the model half understands. They
do show as a stretch without which the text is much likelier, so that is measured apart.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechmill.evaluation.transcriber import Likelihood
from speechmill.modeling.ctc_likelihood import Alphabet
from speechmill.text.normalize import is_mostly_unspaced

_ANYTHING = -1  # The column that a word reads if the model cannot spell it, such as a numeral.
_WORST_NATS = 25.0  # The most that a frame or a token costs.
# Of a wrong letter's cost. A weak model drops letters everywhere, and would gain by any long cut.
_ALLOWANCE = 0.25
# A stretch names the fault if it holds this much of the loss, and the rest of the text fits: that
# is, has less than so much of a wrong text's loss.
_EXPLAINS, _REST_FITS = 0.25, 0.7
_TRUSTED_CONFIDENCE = 0.7


class Evidence(NamedTuple):
    loss: float  # The model's best guess less the text, in nats for each letter or token.
    decoy: float  # What a wrong text costs here: the same of it spelt backwards, or on silence.
    added: float  # Letters in a row that are written and not said.
    missing: float  # Letters in a row that are said and not written.
    word: float  # The loss of the word that fits worst, in nats. 0 for a CTC model.
    fault: str  # What is wrong with the text, if anything is.


def _fault(added: float, missing: float, loss: float, if_wrong: float) -> str:
    stretch = max(added, missing)
    if stretch < _EXPLAINS * loss or loss - stretch > _REST_FITS * (if_wrong - stretch):
        return "other_text"
    return "words_added" if added > missing else "words_missing"


def ctc_evidence(frames: np.ndarray, text: str, alphabet: Alphabet) -> Evidence:
    """`frames` is [frames, vocabulary]. Every run of words is tried out, and every gap."""
    ids, cuts = _spell(text, alphabet)
    letters = max(len(text), 1)
    costs = np.nan_to_num(frames - frames.max(1, keepdims=True), nan=0.0).clip(min=-_WORST_NATS)
    costs = np.column_stack([costs, np.zeros(len(costs))])
    if len(ids) + np.count_nonzero(ids[1:] == ids[:-1]) > len(costs):  # It has no path.
        return Evidence(_WORST_NATS, np.nan, letters, 0.0, 0.0, "words_added")
    forward, backward, decoy = _best_paths(costs, ids, alphabet.blank)
    loss, decoy_loss = -forward[-1, -2:].max(), -decoy[-1, -2:].max()
    # [frames + 1, cuts]: the text up to a cut, said by then; and the rest of it, said afterwards.
    before, after = _having_said(forward, cuts), _having_said(backward[::-1], len(ids) - cuts)
    path = frames.argmax(1)
    heard = np.count_nonzero((np.diff(path, prepend=-1) != 0) & (path != alphabet.blank))
    per_token = max(decoy_loss / max(len(ids), heard, 1), 1.0)
    per_letter = per_token * max(len(ids), 1) / letters
    allowed = _ALLOWANCE * per_token * cuts
    starts = np.maximum.accumulate(before + allowed, axis=1)
    added = loss + (starts[:, :-1] + (after - allowed)[:, 1:]).max(initial=-loss)
    missing = loss + (np.maximum.accumulate(before, axis=0) + after).max()
    fault = _fault(added, missing, loss, decoy_loss)
    stretches = added / per_letter, missing / per_letter
    return Evidence(loss / letters, decoy_loss / letters, *stretches, 0.0, fault)


def _spell(text: str, alphabet: Alphabet) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the places among them where a word starts or the text ends."""
    spellings = map(alphabet.spell, text.split())
    words = [[_ANYTHING] if word.unknown else word.ids for word in spellings]
    space = [] if alphabet.space is None else [alphabet.space]
    words = [word + space for word in words if word]
    if words:
        words[-1] = words[-1][: len(words[-1]) - len(space)]
    ids = np.array([number for word in words for number in word], int)
    if is_mostly_unspaced(text):
        return ids, np.arange(len(ids) + 1)
    return ids, np.array([0, *accumulate(map(len, words))])


def _best_paths(costs: np.ndarray, ids: np.ndarray, blank: int) -> np.ndarray:
    """[3, frames + 1, states]: the best score of each state after so many frames.

    For the text; for the text and the clip both backwards; and for the text backwards alone.
    """
    labels = np.full((3, 2 * len(ids) + 1), blank)
    labels[:, 1::2] = [ids, ids[::-1], ids[::-1]]
    skip = np.full(labels.shape, -np.inf, np.float32)
    skip[:, 3::2][labels[:, 3::2] != labels[:, 1:-2:2]] = 0.0
    scores = np.full((len(costs) + 1, 3, labels.shape[1] + 2), -np.inf, np.float32)
    scores[0, :, 2] = 0.0
    for row, clip in enumerate((costs, costs[::-1], costs)):
        scores[1:, row, 2:] = clip[:, labels[row]]
    for last, now in pairwise(scores):
        now[:, 2:] += np.maximum(np.maximum(last[:, 2:], last[:, 1:-1]), last[:, :-2] + skip)
    return scores[:, :, 2:].swapaxes(0, 1)


def _having_said(scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """In the last of so many tokens, or in the blank after it."""
    return np.maximum(scores[:, 2 * tokens], scores[:, np.maximum(2 * tokens - 1, 0)])


def decoy_of(text: str) -> str:
    return text[::-1]


def decoder_evidence(
    given: Likelihood, decoy: Likelihood, text: str, hypothesis: str, confidence: float = 1.0
) -> Evidence:
    """For a model that writes token by token. The two texts are normalised.

    Such a model recovers after a wrong stretch, whose length its likelihood therefore hides. So
    stretches are measured against its hypothesis, and count for less if its `confidence` is low.
    """
    edits = Levenshtein.opcodes(text, hypothesis)
    surplus = [(e.src_end - e.src_start) - (e.dest_end - e.dest_start) for e in edits]
    # Letters of a stretch match others by chance, so a match only counts against it in part.
    matched = [_ALLOWANCE * (e.src_end - e.src_start) * (e.tag == "equal") for e in edits]
    added, missing = (_largest_run(sign * np.array(surplus) - matched) for sign in (1, -1))
    distances = (Levenshtein.distance(one, hypothesis) for one in (text, decoy_of(text)))
    words, heard = text.split(), hypothesis.split()
    is_near = len(words) == len(heard) and 0 < 2 * Levenshtein.distance(words, heard) < len(words)
    fault = "wrong_word" if is_near else _fault(added, missing, *distances)
    trust = min(confidence / _TRUSTED_CONFIDENCE, 1.0)
    stretches = trust * added, trust * missing
    return Evidence(_loss(given), _loss(decoy), *stretches, _worst_word(given), fault)


def _worst_word(found: Likelihood) -> float:
    """A rare word has many tokens that each cost a little, so it is allowed more."""
    losses = ((w.best - w.log_probability) / max(w.tokens, 1) ** 0.5 for w in found.words)
    return min(max(losses, default=0.0), _WORST_NATS)


def _loss(found: Likelihood) -> float:
    return min((found.best - found.total) / (len(found.tokens) + 1), _WORST_NATS)


def _largest_run(values: np.ndarray) -> float:
    sums = np.append(0.0, np.cumsum(values))
    return float((sums - np.minimum.accumulate(sums)).max())
