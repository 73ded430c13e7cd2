"""The bonus for terms, beside a plain search of the text, and the searches that add it."""

import random
from itertools import groupby, product

import numpy as np
import pytest

from speechmill.runtimes import ctc_search
from speechmill.runtimes.bias import START, Bias, Strength, token_text
from speechmill.runtimes.parakeet.heads import log_softmax
from speechmill.runtimes.parakeet.search import search
from tests.runtimes.test_transducer import NONE, every_text, table_heads

EACH = Strength(per_letter=100.0, most=3.0, beams=64, candidates=9)  # Every term earns 3.


def bonus(terms, tokens):
    bias, state, total = Bias(terms, [*map(token_text, tokens)], EACH), START, 0.0
    for number in range(len(tokens)):
        state, gain = bias.step(state, number)
        total += gain
    return total + bias.finish(state)


@pytest.mark.parametrize(
    ("terms", "tokens", "found"),
    [
        (["Acme"], ["▁AC", "me", "."], 1),
        (["acme"], ["▁acme", "<unk>", "'s", "▁ac", "me"], 2),
        (["acme"], ["▁acme", "s", "▁pacme", "▁ac"], 0),
        (["Wi-Fi", "AT&T"], ["wi", "|", "fi", ",", "▁at", "&", "t"], 2),
        (["new york times", "york"], ["▁new", "▁york", "▁is"], 1),
        (["new york times", "new york"], ["▁new", "▁york", "▁new", "▁york", "▁times"], 2),
        (["दिल्ली"], [b" ", *(bytes([byte]) for byte in "दिल्ली".encode()), "।"], 1),
        (["Zoë"], ["▁Zo", "<0xC3>", "<0xAB>"], 1),
        (["北京"], ["在", "北", "京", "了"], 1),
    ],
)
def test_only_whole_terms_keep_a_bonus(terms, tokens, found):
    assert bonus(terms, tokens) == pytest.approx(3 * found)


def test_how_a_text_is_cut_into_tokens_changes_nothing():
    draw = random.Random(0)
    for _ in range(300):
        terms = ["".join(draw.choices("ab", k=draw.randint(1, 3))) for _ in range(3)]
        text = "".join(draw.choices("ab ", k=14)) + " aabb"
        cuts = sorted({0, *draw.choices(range(len(text)), k=8)})
        tokens = [text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)]
        assert bonus(terms, tokens) == pytest.approx(3 * sum(w in terms for w in text.split()))


def test_a_term_that_the_model_cannot_write_is_named(capsys):
    Bias(("ab", "b2b"), [b"a", b"b"], EACH)
    assert "1 of the terms, such as 'b2b'" in capsys.readouterr().err


def test_the_ctc_search_finds_the_best_text_of_all_paths():
    names, changed = ["<pad>", "|", "a", "b"], 0
    bias = Bias(("ab", "b"), [*map(token_text, names)], EACH._replace(beams=500))
    for seed in range(10):
        scores, chances = log_softmax(np.random.default_rng(seed).normal(size=(4, 4))), {}
        for path in product(range(4), repeat=4):
            ids = (*(number for number, _ in groupby(path) if number),)
            chances[ids] = np.logaddexp(chances.get(ids, -np.inf), scores[range(4), path].sum())
        words = {ids: "".join(names[n] for n in ids).split("|") for ids in chances}
        best = max(chances, key=lambda i: chances[i] + 3 * sum(w in ("ab", "b") for w in words[i]))
        assert (*ctc_search.search_terms(scores, 0, 1, bias),) == best
        changed += best != max(chances, key=chances.get)
    assert changed > 3


def test_the_transducers_search_finds_the_best_text_of_all_paths():
    bias, changed = Bias(("ab",), [b"a", b"b"], EACH), 0
    for seed in range(20):
        heads, frames = table_heads(seed, (1, 2))
        chances = every_text(heads, frames, 3)
        scores = {ids: np.log(p) + 3 * (ids == (0, 1)) for ids, p in chances.items()}
        found = search(heads, [frames], 1, NONE, bias)[0].tokens
        assert found == max(scores, key=scores.get)
        changed += found != search(heads, [frames], 64, NONE)[0].tokens
    assert changed > 3
