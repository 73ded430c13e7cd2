import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from speechmill.batching import lengths
from speechmill.batching.lengths import read_lengths, write_lengths


def words_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


@pytest.fixture
def count(corpus_of, tmp_path, monkeypatch):
    """Returns the lengths of some transcripts, and how many of them had to be tokenized."""
    counted = []
    real = lengths.token_counter

    def watched(tokenizer):
        counter = real(tokenizer)
        return lambda texts: counted.extend(texts) or counter(texts)

    monkeypatch.setattr(lengths, "token_counter", watched)

    def count(transcripts, tokenizer=None):
        counted.clear()
        corpus = corpus_of(transcript=transcripts)
        write_lengths(corpus, tokenizer or words_tokenizer(), tmp_path, cache=tmp_path / "cache")
        return read_lengths(tmp_path).tolist(), len(counted)

    return count


def test_the_same_text_is_counted_once(count):
    assert count(["a b", "c", "एक दो तीन"]) == ([2, 1, 3], 3)
    assert count(["a b", "c", "एक दो तीन"]) == ([2, 1, 3], 0)


def test_changed_text_is_counted_again_though_rows_and_sizes_are_the_same(count):
    count(["a b", "cde"])
    assert count(["a b", "c e"])[0] == [2, 2]


def test_text_that_moves_between_rows_is_counted_again(count):
    count(["a b ", "c"])
    assert count(["a ", "b c"])[0] == [1, 2]


def test_another_tokenizer_has_its_own_counts(count):
    count(["a, b"])
    other = words_tokenizer()
    other.pre_tokenizer = pre_tokenizers.Whitespace()
    assert count(["a, b"], other) == ([3], 1)
    assert count(["a, b"]) == ([2], 0)


def test_a_truncated_cache_entry_is_counted_again(count, tmp_path):
    count(["a b", "c"])
    (entry,) = tmp_path.rglob("*.counts")
    entry.write_bytes(entry.read_bytes()[:5])
    assert count(["a b", "c"]) == ([2, 1], 2)


def test_counts_of_text_that_is_gone_leave_the_cache(count, tmp_path):
    count(["a"])
    count(["b"])
    assert len(list(tmp_path.rglob("*.counts"))) == 1


@pytest.mark.slow
def test_rows_put_in_front_do_not_make_the_rest_be_counted_again(count):
    words = random.Random(0).choices(range(1, 6), k=151_000)
    texts = [" ".join("a" * size) for size in words]
    count(texts[1000:])
    found, counted = count(texts)
    assert found == words
    assert counted < 10_000


def test_rows_of_one_size_are_still_cached_in_parts(count):
    count(["a b"] * 70_000)
    assert count(["a b"] * 70_000 + ["c"]) == ([2] * 70_000 + [1], 70_001 - 65_536)


def test_a_count_too_large_for_a_byte_is_kept(count):
    assert count(["a", "b " * 300])[0] == [1, 300]
