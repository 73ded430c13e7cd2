"""Builds the language model from the training transcripts and the user's text."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from speechmill.base.errors import UserError
from speechmill.base.paths import ROOT
from speechmill.base.progress import note
from speechmill.corpus.reading.formats.lines import BadLine, read_lines
from speechmill.modeling.preparation import Texts

from .counting import Chunk
from .leaks import ScoredSentences, is_one_word
from .ngram import write_arpa
from .options import LanguageModelOptions
from .vocabulary import UNKNOWN_ID, encode, tokens_of

_CHUNK_CHARACTERS, _LONGEST_LINE_BYTES = 1_000_000, 1 << 20


def write_language_model(
    options: LanguageModelOptions,
    texts: Texts,
    scored: Sequence[str],
    tokenizer: Tokenizer,
    file: Path,
) -> list[int]:
    """Returns the numbers of the `scored` sentences that were left out of its text."""
    tokens, transcripts = tokens_of(tokenizer), _transcripts(texts, options.max_sentences)
    sentences, left_out = ScoredSentences(scored, tokens), set[int]()
    # A training transcript of one word is vocabulary, as in a corpus of digits or commands.
    words = set(filter(is_one_word, transcripts))

    def spelt(lines: Iterable[str]) -> Iterator[Chunk]:
        for chunk in _chunks(lines):
            leaks = [(at, n) for at, n in sentences.overlaps(chunk) if chunk[at] not in words]
            left_out.update(number for _, number in leaks)
            leaking = {at for at, _ in leaks}
            kept = [line for at, line in enumerate(chunk) if at not in leaking]
            yield [ids for ids in encode(tokenizer, kept) if ids]

    sources = [spelt(transcripts)]
    if options.text:
        sources.append(_checked(spelt(_read(options.text)), options.text))
    kept = write_arpa(
        sources,
        tokens,
        file,
        order=options.order,
        most=options.max_ngrams,
        first_share=options.transcript_share,
    )
    note(f"The language model has {kept:,} n-grams, in {file.stat().st_size / 1e6:,.1f} MB.")
    return sorted(left_out)


def _transcripts(texts: Texts, most: int) -> Collection[str]:
    """Each comes once: a corpus of read speech repeats its prompts, which a language does not."""
    share, chosen = max(most // len(texts), 1), list[str]()
    for transcripts in texts.values():
        distinct = [*dict.fromkeys(transcripts)]
        chosen += distinct[:: max(-(-len(distinct) // share), 1)]
    return dict.fromkeys(chosen)


def _read(name: str) -> Iterator[str]:
    where = f"model.language_model.text: {name}"
    for number, line in read_lines(ROOT / name, where, limit=_LONGEST_LINE_BYTES):
        if isinstance(line, BadLine):
            raise UserError(
                f"{where}, line {number}: {line.detail}. It must be text, a sentence to a line."
            )
        yield line.strip()


def _chunks(lines: Iterable[str]) -> Iterator[list[str]]:
    """A line comes once in each, so that boilerplate counts for little."""
    chunk, size = dict[str, None](), 0
    for line in lines:
        size += 0 if line in chunk else len(line)
        chunk[line] = None
        if size >= _CHUNK_CHARACTERS:
            yield [*chunk]
            chunk, size = {}, 0
    yield [*chunk]


def _checked(chunks: Iterable[Chunk], name: str) -> Iterator[Chunk]:
    """Passes them on, and says how much of the text the vocabulary cannot spell."""
    seen = Counter[str]()
    for chunk in chunks:
        seen.update(lines=len(chunk), tokens=sum(map(len, chunk)))
        for ids in chunk:
            seen["unknown"] += (unknown := ids.count(UNKNOWN_ID))
            seen["readable"] += 2 * unknown < len(ids)
        yield chunk
    if not seen["readable"]:
        problem = "is in characters that no training transcript has"
        raise UserError(
            f"model.language_model.text: {name} {problem if seen['lines'] else 'has no sentence'}. "
            "Name a text in the corpus's languages, with other sentences than dev and test."
        )
    share = seen["unknown"] / seen["tokens"]
    note(
        f"{name}: {seen['lines']:,} lines. The language model skips {share:.1%} of their tokens, "
        "which are characters that no training transcript has."
    )
