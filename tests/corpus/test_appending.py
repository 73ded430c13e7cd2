"""A new shard costs its own reading and its own files, and the corpus is as if built anew."""

import shutil

import polars as pl
import pytest

from speechmill.audio.reader import AudioReader, AudioUnreachable
from speechmill.corpus.cleaning import gathering
from speechmill.corpus.cleaning.clean import clean
from speechmill.corpus.indexing.index import index
from speechmill.corpus.reading.locate import file_stamp
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.store import Corpus

pytestmark = pytest.mark.slow
SHARDS, ROWS = 120, 3
SOURCES = [{"path": "shards/*.parquet", "language": "en"}]


class Shards:
    def __init__(self, root, write, clip, tar):
        self.root, self._write, self._clip, self._tar = root, write, clip, tar
        self.read = []

    def add(self, name, text="some words", lengths=(1.0, 1.1, 1.2)):
        members = [(f"{row}.wav", self._clip(seconds)) for row, seconds in enumerate(lengths)]
        self._write(f"shards/{name}.tar", self._tar(members))
        rows = [
            {
                "sample_id": f"{name}-{member}",
                "transcript": text if member != "2.wav" else "[noise]",
                "speaker": name,
                "tar_path": f"{name}.tar",
                "tar_member_name": member,
            }
            for member, _ in members
        ]
        self._newest = self.root / self._write(f"shards/{name}.parquet", rows)

    def build(self, *, cached=True, **options):
        """Every file that DVC would store, by its path."""
        while file_stamp(self._newest.stat()) is None:  # Too fresh to be remembered.
            pass
        self.read.clear()
        data, cache = self.root / "data", self.root / "cache" if cached else None
        shutil.rmtree(data, ignore_errors=True)
        (data / "corpus").mkdir(parents=True)
        settings = CorpusSettings(sources=SOURCES, workers=1, max_reject_rate=0.5, **options)
        clean(settings, self.root, data / "cleaned", cache=cache)
        self.report = index(data / "cleaned", settings, self.root, data / "corpus", cache=cache)
        return {str(f.relative_to(data)): f.read_bytes() for f in data.rglob("*") if f.is_file()}

    def kept(self):
        return pl.read_parquet(self.root / "data/corpus/kept")


@pytest.fixture
def shards(tmp_path, write, clip, tar, monkeypatch):
    shards, real = Shards(tmp_path, write, clip, tar), gathering.read_manifest

    def watched(manifest):
        shards.read.append(manifest.path.stem)
        return real(manifest)

    monkeypatch.setattr(gathering, "read_manifest", watched)
    for number in range(SHARDS):
        shards.add(f"shard-{number:03}")
    return shards


@pytest.mark.parametrize("name", ["a-first", "shard-060b"])
def test_only_the_new_shard_is_read_and_most_parts_keep_their_bytes(shards, name):
    before = shards.build()
    shards.add(name)
    after = shards.build()
    assert shards.read == [name]
    for folder in ("cleaned/rows", "cleaned/rejected", "corpus/kept"):
        parts = [data for path, data in after.items() if path.startswith(folder)]
        assert len(parts) >= 4
        assert 1 <= sum(data not in before.values() for data in parts) <= 2, folder
    assert after == shards.build(cached=False)


def test_an_edited_a_removed_and_a_forgotten_manifest_give_what_a_first_run_would(shards):
    shards.build()
    shards.add("shard-007", text="same size.")
    (shards.root / "shards/shard-100.parquet").unlink()
    remembered = sorted((shards.root / "cache/manifests").glob("*/rows/*"))
    for file in remembered[:10]:
        file.write_bytes(file.read_bytes()[:-9])
    files = shards.build()
    assert "shard-007" in shards.read and 8 <= len(shards.read) <= 11
    assert shards.kept().filter(speaker="shard-007")["transcript"].to_list() == ["same size."] * 2
    assert len(list((shards.root / "cache/manifests").glob("*/rows/*"))) == SHARDS - 1
    assert files == shards.build(cached=False)


def test_a_changed_setting_reaches_remembered_rows(shards):
    shards.build()
    assert len(shards.kept()) == 2 * SHARDS
    shards.build(keep_markup=["[noise]"])
    assert len(shards.kept()) == ROWS * SHARDS


def test_a_corpus_in_parts_still_notices_a_repacked_tar(shards, write, tar, clip):
    shards.build()
    write("shards/shard-119.tar", tar([("0.wav", clip(1.1)), ("1.wav", clip(1.0))]))
    corpus = Corpus.open(shards.root / "data/corpus", root=shards.root, cache=shards.root / "map")
    *others, _, last = corpus.utterances(range(len(corpus)))
    assert {len(AudioReader(8000).read(*row.clip)) for row in others} == {8000, 8800}
    with pytest.raises(AudioUnreachable, match="changed since it was indexed"):
        AudioReader(8000).read(*last.clip)


def test_the_fingerprint_is_of_the_rows_however_they_are_cut_and_named(shards, monkeypatch):
    shards.build(dev_share=0, test_share=0)
    before = shards.report
    monkeypatch.setattr("speechmill.corpus.indexing.index.CHUNK_ROWS", 37)
    monkeypatch.setattr("speechmill.corpus.parts._MANIFESTS", 1000)
    for file in shards.root.glob("shards/*.parquet"):
        rows = pl.read_parquet(file).with_columns(
            pl.col("tar_path", "sample_id").str.replace("^", "x")
        )
        rows.write_parquet(file)
        file.with_suffix(".tar").rename(file.with_name(f"x{file.stem}.tar"))
    shards.build(dev_share=0, test_share=0)
    assert shards.report["fingerprint"] == before["fingerprint"]
    assert shards.report["files_hash"] != before["files_hash"]
