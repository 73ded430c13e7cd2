"""The language model: its counts, its probabilities as KenLM reads them, its text, and its runs."""

import bz2
import gzip
import json
import lzma
import shutil
from collections import Counter

import numpy as np
import pytest
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from speechmill.base.errors import UserError
from speechmill.conversion.stock.calls import search_of
from speechmill.params.entry import shape_of
from speechmill.runtimes import ctc_decoding as decoding
from tests.models.opened import use_case
from tests.models.test_ctc import TOKENS, module, write_arpa

START, END = len(TOKENS), len(TOKENS) + 1


def next_token_probabilities(file, context):
    """By KenLM, of every token but blank, and last of the sentence's end."""
    model = KenLM(str(file), Dictionary(TOKENS))
    state = model.start(False)
    for number in context:
        state, _ = model.score(state, number)
    scores = [model.score(state, number)[1] for number in range(1, len(TOKENS))]
    return 10 ** np.array([*scores, model.finish(state)[1]])


def drawn(seed, count, longest=9):
    """Sentences of the unknown token, the space, "a" and "b"."""
    rng, odds = np.random.default_rng(seed), [0.05, 0.15, 0.6, 0.2]
    return [(1 + rng.choice(4, rng.integers(longest + 1), p=odds)).tolist() for _ in range(count)]


def ngrams_in(file):
    lines = gzip.decompress(file.read_bytes()).decode().splitlines()
    return {line.split("\t")[1] for line in lines if "\t" in line}


@pytest.mark.parametrize(("order", "most"), [(2, 1000), (3, 1000), (6, 1000), (6, 40)])
@pytest.mark.parametrize("sizes", [(40, 0, 1), (40, 0, 9), (5, 200, 9), (0, 0, 9)])
def test_the_probabilities_sum_to_one(tmp_path, order, most, sizes):
    texts, file = [drawn(seed, sizes[seed], sizes[2]) for seed in (0, 1)], tmp_path / "arpa.gz"
    assert write_arpa(file, *texts, order=order, most=most, chunk=7) <= most
    for context in [*texts[0][:4], [], [5], [3, 5, 3], [3] * 6]:
        # The file has three decimals of each logarithm.
        assert next_token_probabilities(file, context).sum() == pytest.approx(1, abs=3e-3)


def test_terms_and_the_language_model_both_count(tmp_path):
    write_arpa(tmp_path / decoding.ARPA, [[3, 4, 3, 4]] * 9 + [[4, 3]], order=3)
    frames = np.full((8, len(TOKENS)), -30.0, np.float32)
    frames[1::2, 0], frames[::2, 3:5] = 0.0, np.log([0.45, 0.55])
    decode, search = decoding.TextDecoder(tmp_path, TOKENS), decoding.Search(16, weight=0.8)
    assert decode(frames, decoding.Search(), ("aa",)) == "bbbb"
    assert decode(frames, search, ("aa",)) == decode(frames, search) == "abab"
    assert decode(frames, search, ("abba",)) == "abba"


def test_it_is_kneser_neys(tmp_path):
    write_arpa(tmp_path / "arpa.gz", [[3, 4], [3, 3]], order=2)
    # "b" follows one token, "a" and the end two each. Their discounts go to 6 words evenly.
    alone = (2 - 1.3) / 5 + (0.8 + 2 * 1.3) / 5 / 6
    after_a = (1 - 0.8) / 3 + 3 * 0.8 / 3 * alone
    found = next_token_probabilities(tmp_path / "arpa.gz", [3])
    assert found[2] == pytest.approx(after_a, 2e-3)


@pytest.mark.parametrize(("repeats", "share"), [(500, 0.4), (1, 2 / 3)])
def test_a_text_has_the_share_of_its_size_but_never_drowns_the_transcripts(
    tmp_path, repeats, share
):
    texts, found = ([[3, 4], [3, 3]], [[5, 4]] * repeats), []
    for number, chosen in enumerate([texts[:1], texts[1:], texts]):
        write_arpa(tmp_path / f"{number}.gz", *chosen, order=3)
        found.append(next_token_probabilities(tmp_path / f"{number}.gz", [])[[2, 4]])
    np.testing.assert_allclose(found[2], share * found[0] + (1 - share) * found[1], rtol=4e-3)


@pytest.mark.parametrize("most", [30, 200, 10_000])
def test_the_kept_ngrams_are_the_frequent_ones_with_their_exact_counts(most):
    sentences, width, expected = drawn(2, 600), END + 1, Counter()
    for ids in ((START, *sentence, END) for sentence in sentences):
        spans = (ids[at : at + n] for n in range(2, 6) for at in range(len(ids) - n + 1))
        expected.update(span for span in spans if 1 not in span)
    chunks = [sentences[at : at + 50] for at in range(0, 600, 50)]
    levels, _ = module("counting").count_ngrams([chunks], 0.4, width, 5, most)
    grams, found = [(token,) for token in range(width)], {}
    for level in levels[1:]:
        grams = [(*grams[key // width], key % width) for key in level.keys.tolist()]
        found |= zip(grams, level.counts[0].tolist(), strict=True)
    assert len(found) <= most and found.items() <= expected.items()
    assert found.keys() >= dict(expected.most_common(int(0.8 * most))).keys()


def build(tmp_path, text, transcripts=("one or none",), scored=(), name="text"):
    """The model's n-grams, and the numbers of the scored sentences that it left out."""
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    tokenizer = module("vocabulary").train_vocabulary(transcripts, 0, verbatim=False)
    options = module("options").LanguageModelOptions(text=str(tmp_path / name))
    arguments = options, {"en": transcripts}, scored, tokenizer, tmp_path / "arpa.gz"
    left_out = module("language_model").write_language_model(*arguments)
    return ngrams_in(tmp_path / "arpa.gz"), left_out


def test_a_digit_or_a_foreign_letter_costs_only_the_ngrams_that_hold_it(tmp_path):
    found, _ = build(tmp_path, "reno 1984 neon\nrožrr\nсовсем другой язык\n")
    assert {"<s> r e n o |", "| n e o n </s>", "<s> r o", "r r </s>"} <= found
    assert not {"| |", "o r r"} & found and [g for g in found if "<unk>" in g] == ["<unk>"]


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_the_text_may_be_compressed_and_must_be_whole(tmp_path, pack):
    text = "reno\r\n\r\nneon\r\n"
    assert build(tmp_path, pack(text.encode("utf-8-sig"))) == build(tmp_path, "reno\nneon")
    with pytest.raises(UserError, match=r"language_model\.text: .* is damaged or cut short"):
        build(tmp_path, pack(text.encode())[:-9])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "has no sentence"),
        ("совсем другой язык", "is in characters that no training transcript has"),
        ("é one\n".encode() * 9 + b"on\xff", "line 10: byte 3 is not UTF-8"),
    ],
)
def test_a_text_of_no_use_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        build(tmp_path, text)


def test_a_scored_sentence_is_found_in_transcripts_and_paragraphs_and_a_word_stays(tmp_path):
    long, second = "The keeper climbed the stairs at dusk", "He lit the lamp and went to sleep"
    scored = ["Good morning", "seven", long, f"Later on. {second}", "今天的天气非常好呀", "你好"]
    scored += ["no", "Mind the step"]
    transcripts, kept = ["seven", "good morning to you"], "The keeper climbed a tree"
    lines = [f"It rained. {long.upper()}, and waited.", second, "他说：今天的天气非常好呀。", kept]
    lines += ["12. Mind the step [3]"]
    letters = "abcdefghijklmnopqrstuvwxyz 好你"
    every = ["good morning!", "你好", letters, *transcripts]
    expected, _ = build(tmp_path, kept, [letters, *transcripts])
    assert build(tmp_path, "\n".join(lines), every, scored) == (expected, [0, 2, 3, 4, 5, 7])


def test_an_export_with_a_plain_arpa_file_decodes_as_before(tmp_path):
    write_arpa(packed := tmp_path / decoding.ARPA, [[3, 4]] * 9 + [[5]], order=3)
    (tmp_path / "language_model.arpa").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    decoding.write_decoding(tmp_path, ["en"], search := decoding.Search(8, 1.0))
    frames = np.log([[1e-4] * 3 + [1, 1e-4, 1e-4], [1e-4] * 4 + [0.4, 0.6]])
    assert decoding.TextDecoder(tmp_path, TOKENS)(frames, search) == "ab"
    assert search_of(tmp_path, len(TOKENS))["file"] == "language_model.arpa"


@pytest.mark.slow
def test_another_language_model_decoder_or_list_of_terms_exports_again_and_trains_nothing(project):
    (text := project.root / "extra.txt").write_text("one or none\n")
    keys = {"model.decoder": "greedy", "features.precompute": True, "train.top_layers": 0}
    use_case(project, "ctc", **keys, **{"train.steps": 2, "train.dev_samples": 2})
    project.run_stages("train")
    first, export = project.job(), project.root / "data/models/cohere"
    weights = (export / "model.safetensors").read_bytes()
    stored = sorted(project.root.glob("data/cache/features/cohere/*"))

    project.set("models.cohere.model.decoder", "language_model")
    project.set("models.cohere.model.language_model", {"text": "extra.txt", "beams": 4, "order": 3})
    project.prepare().set("models.cohere.terms", "extra.txt")
    text.write_text("ten or nine\n")
    shutil.rmtree(export)
    project.prepare().run_stages("train")
    assert project.job().fingerprint == first.fingerprint
    assert shape_of(project.job().settings) == shape_of(first.settings)
    assert sorted(project.root.glob("data/cache/features/cohere/*")) == stored != []
    assert [r["step"] for r in project.log() if "train/loss" in r.get("metrics", {})][-1:] == [2]
    assert sum("train/loss" in r.get("metrics", {}) for r in project.log()) <= 2
    assert (export / "model.safetensors").read_bytes() == weights
    assert json.loads((export / decoding.DECODING).read_text())["beams"] == 4
    assert "n | o" in ngrams_in(export / decoding.ARPA)
    assert (export / "terms.txt").read_text() == "ten or nine\n"

    project.set("models.cohere.model.verbatim", True).prepare()
    assert project.job().fingerprint != first.fingerprint
