"""Each transcript's token count, so that batches can be planned without tokenizing."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers

from speechmill.base.files import fingerprint, read_json, write_json
from speechmill.base.progress import progress
from speechmill.batching.counting import token_counter
from speechmill.corpus.store import Corpus

_FORMAT_VERSION = 2
_COUNT = np.dtype("<i4")
# A passage has about 2**bits rows. Those of the cache are short, so that few are counted again.
_FILE_BITS, _CACHE_BITS = 14, 11
_CUT_CONTEXT = 16


def write_lengths(
    corpus: Corpus, tokenizer: tokenizers.Tokenizer, out: Path, *, cache: Path
) -> None:
    """Fills the folder `out` with each row's count of tokens, without special tokens.

    Counts are kept in `cache` by tokenizer and text, so that only new text is tokenized. Each
    passage has a file of its own, so DVC's cache too gains only those that changed.
    """
    identity = [tokenizer.to_str(), tokenizer.encode_special_tokens, tokenizers.__version__]
    cache = cache / "lengths-v1" / fingerprint(identity)
    cache.mkdir(parents=True, exist_ok=True)
    unused = set(cache.glob("*.counts"))
    count_tokens = token_counter(tokenizer)

    def counts_of(passage: pa.Array) -> np.ndarray:
        unused.discard(entry := cache / f"{_digest(passage)}.counts")
        counts = entry.read_bytes() if entry.exists() else b""
        if len(counts) != len(passage) * _COUNT.itemsize:  # Absent, or half written.
            counts = np.array(count_tokens(passage.to_pylist()), dtype=_COUNT).tobytes()
            entry.write_bytes(counts)
        return np.frombuffer(counts, _COUNT)

    transcripts = (block["transcript"] for block in corpus.scan(["transcript"]))
    files = 0
    with progress("Tokens", len(corpus)) as advance:
        for files, passage in enumerate(_passages(transcripts, _FILE_BITS), 1):
            numbers = np.concatenate([*map(counts_of, _passages([passage], _CACHE_BITS))])
            np.save(_file(out, files - 1), numbers.astype(np.min_scalar_type(numbers.max())))
            advance(len(passage))
    about = {"format_version": _FORMAT_VERSION, "rows": len(corpus), "files": files}
    write_json(out / "lengths.json", about)
    for entry in unused:
        entry.unlink(missing_ok=True)


def read_lengths(folder: Path) -> np.ndarray:
    """One count for each row of the corpus."""
    about = read_json(folder / "lengths.json", format_version=_FORMAT_VERSION)
    passages = (np.load(_file(folder, number)) for number in range(about["files"]))
    return np.concatenate([np.zeros(0, _COUNT), *passages], dtype=_COUNT)


def _file(folder: Path, number: int) -> Path:
    return folder / f"tokens-{number:06}.npy"


def _passages(blocks: Iterable[pa.Array], bits: int) -> Iterator[pa.Array]:
    """Regroups rows at cuts that the text itself chooses.

    Rows added or removed then change the passage around them, and not every later one.
    """
    fewest, most = 2**bits // 4, 2**bits * 4
    rest = pa.array([], pa.large_string())
    for block in blocks:
        rest = pa.concat_arrays([rest, block]) if len(rest) else block
        start = 0
        for cut in [*_cuts(rest, bits), None]:
            while (cut or len(rest)) - start > most:
                yield rest[start : start + most]
                start += most
            if cut and cut - start >= fewest:
                yield rest[start:cut]
                start = cut
        rest = rest[start:]
    if len(rest):
        yield rest


def _cuts(texts: pa.Array, bits: int) -> list[int]:
    """The places where a hash of the sizes of the last few rows starts with zeros."""
    sizes = pc.binary_length(texts).to_numpy().astype(np.uint64)
    mixed = np.zeros(max(len(sizes) - _CUT_CONTEXT + 1, 0), dtype=np.uint64)
    for shift in range(_CUT_CONTEXT):
        mixed = (mixed + sizes[shift : shift + len(mixed)]) * 0x9E3779B97F4A7C15
    return (np.flatnonzero(mixed >> (64 - bits) == 0) + _CUT_CONTEXT).tolist()


def _digest(texts: pa.Array) -> str:
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, dtype=np.int64)[texts.offset : texts.offset + len(texts) + 1]
    digest = hashlib.sha256(f"{len(texts)}:".encode())
    digest.update(np.diff(bounds).tobytes())
    digest.update(memoryview(data)[bounds[0] : bounds[-1]])
    return digest.hexdigest()[:32]
