"""One random corpus, written in every layout, comes back with the same rows and samples."""

import numpy as np
import pytest

from speechmill.audio.reader import AudioReader
from speechmill.corpus.inventory import fingerprint_sources
from speechmill.corpus.pack import pack
from speechmill.corpus.settings import CorpusSettings
from tests.corpus.layouts import (
    RATE,
    WITH_SPEAKERS,
    WITHOUT_SPEAKERS,
    decoded_parquet,
    fleurs,
    kathbath,
    mls,
    random_corpus,
    text_beside_audio,
)


@pytest.fixture
def written(write):
    def written(layout, corpus):
        files = {}
        for split, rows in corpus.items():
            for name, content in layout(split, rows).items():
                files[name] = files.get(name, []) + content if type(content) is list else content
        for name, content in files.items():
            write(f"corpus/{name}", content)
        return "corpus"

    return written


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", WITH_SPEAKERS + WITHOUT_SPEAKERS)
def test_every_layout_gives_the_same_rows_and_samples(intake, written, tmp_path, layout, seed):
    corpus = random_corpus(seed)
    result = intake(written(layout, corpus), language="en", audio=True)
    assert result.reasons == []
    found = {row["transcript"]: row for row in result.rows.to_dicts()}
    assert sorted(found) == sorted(row.text for rows in corpus.values() for row in rows)
    for split, rows in corpus.items():
        for row in rows:
            kept = found[row.text]
            assert (kept["split"], kept["language"]) == (split, "en")
            assert layout not in WITH_SPEAKERS or kept["speaker"] == row.speaker
            path = tmp_path / kept["audio_path"].replace("corpus:", f"{result.folder}/")
            place = map(
                kept.get, ("audio_offset", "audio_size", "start_s", "duration_s", "channel")
            )
            np.testing.assert_array_equal(AudioReader(RATE).read(path, *place), row.samples / 32768)


@pytest.mark.parametrize("layout", [kathbath, fleurs, mls])
def test_a_corpus_that_names_its_language_in_a_folder_needs_no_other(intake, written, layout):
    assert set(intake(written(layout, random_corpus(0)), language="ta").values("language")) == {
        "en"
    }


def test_fleurs_is_packed_from_the_tar_in_which_it_is_downloaded(write, tar, clip, tmp_path):
    write("hi_in/dev.tsv", "3\t9.wav\tएक।\tएक\tए क |\t8000\tMALE\n")
    write("hi_in/audio/dev.tar.gz", tar([("dev/9.wav", clip(1))], "w:gz"))
    packed = pack(CorpusSettings(sources=["hi_in"], workers=1), tmp_path, tmp_path / "out", 10**6)
    assert (packed.rows, packed.rejected) == (1, {})


def test_a_list_beside_a_manifest_is_skipped_with_a_note(intake, write, manifest, capsys):
    manifest([{}], "in/data/m.jsonl")
    write("in/filelist.txt", "a.wav|some other words\n")
    assert intake("in").values("source") == ["in/data/m.jsonl"]
    assert "filelist.txt" in capsys.readouterr().err


def test_clips_and_texts_without_a_partner_are_rejects(intake, write):
    for name in ("wav/a.wav", "wav/b.wav", "txt/a.txt", "txt/c.txt", "wav/d.wav", "txt/d.txt"):
        write(f"in/{name}", b"\xff\xfe\xfd" if name == "txt/d.txt" else "one")
    result = intake("in", language="en")
    assert result.values("audio_path") == ["in/wav/a.wav"]
    assert result.reasons == [
        (2, "empty_transcript"),
        (3, "bad_encoding"),
        (4, "bad_audio_reference"),
    ]


def test_an_edited_text_file_changes_the_sources_fingerprint(write, clip, tmp_path):
    write("in/a.wav", clip(1))
    settings = CorpusSettings(sources=[{"path": "in", "language": "en"}], workers=1)
    found = []
    for text in ("one", "two", "one"):
        write("in/a.txt", text)
        found.append(fingerprint_sources(settings, tmp_path, tmp_path / "cache"))
    assert found[0] == found[2] != found[1]


def test_decoded_samples_are_stored_with_no_time_in_their_header(intake, written):
    result = intake(written(decoded_parquet, random_corpus(0)), language="en", audio=True)
    stored = next((result.folder / "audio").iterdir()).read_bytes()
    assert stored.partition(b"PEAK")[2][8:12] == bytes(4)


def test_an_index_inside_the_download_goes_before_its_copy_outside(intake, write):
    for name in ("line_index_male.tsv", "male/line_index.tsv", "male/m_1.wav"):
        write(f"slr/{name}", "m_1\tone\n")
    assert intake("slr", language="en").values("source") == ["slr/male/line_index.tsv"]


@pytest.mark.parametrize("layout", [mls, text_beside_audio])
def test_a_list_of_speakers_is_no_manifest(intake, written, write, capsys, layout):
    write("corpus/SPEAKERS.TXT", "10 | F | Ann Lee\n11 | M | Bo Li\n")
    assert intake(written(layout, random_corpus(0)), language="en").report["kept"] == 12
    assert "Skipped" not in capsys.readouterr().err


def test_a_list_of_ids_is_found_by_its_audio(intake, write):
    write("in/lines.txt", "a|good morning\n")
    write("in/wavs/a.wav", b"")
    assert intake("in", language="en").values("audio_path") == ["in/wavs/a.wav"]
