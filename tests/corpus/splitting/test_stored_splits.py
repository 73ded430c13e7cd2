"""A row that was trained on never becomes a dev or test row, whatever happens to the project."""

import json
import shutil
from contextlib import chdir
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import soundfile

from speechmill.audio import tar
from speechmill.base.errors import UserError
from speechmill.corpus.pack import pack
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.splitting.stored_splits import merge_copies
from speechmill.stages import clean, index

pytestmark = pytest.mark.slow
SHARES = {"dev_share": 0.2, "test_share": 0.2, "split_method": "stored", "workers": 1}


def record(path, number, seconds=0.2):
    """Noise that only `number` has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    steps = np.random.default_rng(number).integers(-9000, 9000, round(8000 * seconds) + number)
    soundfile.write(path, steps.astype("i2"), 8000)
    return path


def write_manifest(path, rows):
    path.write_text("".join(json.dumps({"language": "en", **row}) + "\n" for row in rows))


def add_clips(folder, numbers, name="m.jsonl", suffix="wav", absolute=False):
    """The text tells the rows apart, and they have no ids."""
    paths = [record(folder / f"clips/{n % 1000}.{suffix}", n) for n in numbers]
    paths = paths if absolute else [path.relative_to(folder) for path in paths]
    rows = [{"path": str(p), "text": f"n {n}"} for p, n in zip(paths, numbers, strict=True)]
    write_manifest(folder / name, rows)


def splits_in(root):
    return dict(pl.read_parquet(root / "data/corpus/kept").select("transcript", "split").rows())


@pytest.fixture
def build(tmp_path):
    def build(*sources, **keys):
        params = SimpleNamespace(corpus=CorpusSettings(sources=sources, **SHARES | keys))
        with chdir(tmp_path):
            clean.run(params)
            shutil.rmtree("data/corpus", ignore_errors=True)  # As DVC does.
            index.run(params)
        return splits_in(tmp_path)

    return build


def test_an_older_file_of_splits_moves_no_row(build, tmp_path):
    add_clips(tmp_path, range(20))
    build("m.jsonl")
    older = (tmp_path / "splits.parquet").read_bytes()
    add_clips(tmp_path, range(40))
    before = build("m.jsonl")
    (tmp_path / "splits.parquet").write_bytes(older)
    add_clips(tmp_path, range(80))
    assert before.items() < build("m.jsonl").items()


def test_the_committed_file_alone_is_enough_for_a_clone(build, tmp_path):
    add_clips(tmp_path, range(30))
    before = build("m.jsonl")
    shutil.rmtree(tmp_path / "data")
    add_clips(tmp_path, range(60))
    assert before.items() < build("m.jsonl").items()


def test_audio_that_moves_to_another_disk_keeps_its_splits(build, tmp_path):
    add_clips(tmp_path / "a", range(40), absolute=True)
    before, report = (
        build("a/m.jsonl"),
        json.loads((tmp_path / "data/corpus/report.json").read_text()),
    )
    shutil.rmtree(tmp_path / "a")
    add_clips(tmp_path / "b", range(40), absolute=True)
    assert build("b/m.jsonl") == before
    assert report["fingerprint"] in (tmp_path / "data/corpus/report.json").read_text()


def test_ids_that_collide_and_shift_move_no_row(build, tmp_path):
    add_clips(tmp_path / "a", range(30))
    add_clips(tmp_path / "b", range(1000, 1030))
    before = build("a/m.jsonl", "b/m.jsonl")
    add_clips(tmp_path / "b", range(1001, 1030))
    assert build("a/m.jsonl", "b/m.jsonl").items() < before.items()


def test_clips_keep_their_splits_in_a_tar_under_other_names_and_texts(build, tmp_path):
    add_clips(tmp_path, range(40))
    before, rows = build("m.jsonl"), []
    with (tmp_path / "s.tar").open("wb") as out:
        for at, n in enumerate(reversed(range(40))):
            tar.write_member(out, f"{at}.wav", (tmp_path / f"clips/{n}.wav").read_bytes())
            rows.append(
                {"id": f"clips/{at}", "tar": "s.tar", "member": f"{at}.wav", "text": f"m {n}"}
            )
    write_manifest(tmp_path / "m.jsonl", rows)
    assert {text.replace("m", "n"): split for text, split in build("m.jsonl").items()} == before


@pytest.mark.parametrize("moved", [False, True])
def test_clips_that_are_encoded_again_stay_in_train(build, tmp_path, moved):
    add_clips(tmp_path / "a", range(40), absolute=moved)
    before = build("a/m.jsonl")
    add_clips(tmp_path / "b", range(40), suffix="flac", absolute=moved)
    after = build("b/m.jsonl")
    assert all(
        after[text] == split for text, split in before.items() if split == "train" or not moved
    )
    assert "test" in after.values()


def test_segments_of_a_recording_stay_together_also_once_they_are_packed(build, tmp_path):
    def by_recording(splits):
        return {(text.split()[0], split) for text, split in splits.items()}

    rows = [
        {
            "path": record(tmp_path / f"{n}.wav", n, 2).name,
            "start": at / 4,
            "duration": 0.25,
            "text": f"r{n} {at}",
        }
        for n in range(5)
        for at in range(8)
    ]
    write_manifest(tmp_path / "m.jsonl", rows)
    before = build("m.jsonl")
    assert sorted(split for _, split in by_recording(before)) == ["dev", "test", *["train"] * 3]
    pack(CorpusSettings(sources=["m.jsonl"], workers=1), tmp_path, tmp_path / "packed", 10**6)
    assert build("packed/manifest.parquet") == before
    assert len(by_recording(build("packed/manifest.parquet", redraw=1))) == 5


def test_a_machines_labels_are_kept_out_of_dev_and_test(build, tmp_path):
    rows = [
        {
            "path": record(tmp_path / f"{n}.wav", n).name,
            "text": f"n {n}",
            "labelled_by": "m" * (n > 9),
        }
        for n in range(40)
    ]
    write_manifest(tmp_path / "m.jsonl", rows)
    held_out = [int(text[2:]) for text, split in build("m.jsonl").items() if split != "train"]
    assert held_out and max(held_out) <= 9


def test_rows_that_were_declared_train_stay_there_until_the_splits_are_drawn_anew(build, tmp_path):
    add_clips(tmp_path, range(20))
    first = build("m.jsonl")
    build({"path": "m.jsonl", "split": "train"})
    assert {*build("m.jsonl").values()} == {"train"}
    assert build("m.jsonl", redraw=1) == first


def test_a_corpus_from_elsewhere_is_merged_and_a_conflict_goes_to_train(build, tmp_path):
    add_clips(tmp_path, range(40))
    theirs = build("m.jsonl")
    (tmp_path / "data/corpus").rename(tmp_path / "theirs")
    shutil.rmtree(tmp_path / "data")
    (tmp_path / "splits.parquet").unlink()
    ours = build("m.jsonl", test_share=0.4)
    shutil.rmtree(tmp_path / "data/corpus")
    (tmp_path / "theirs").rename(tmp_path / "data/corpus")

    conflicts = merge_copies(tmp_path, CorpusSettings(sources=["m.jsonl"])).conflicts()

    assert conflicts == sum(ours[text] != theirs[text] for text in ours) > 0
    merged = build("m.jsonl")
    assert all(merged[text] == "train" for text in ours if "train" in (ours[text], theirs[text]))


def test_an_experiment_adds_to_the_projects_splits_and_moves_none(build, tmp_path, monkeypatch):
    add_clips(tmp_path, range(20))
    before = build("m.jsonl")
    add_clips(copy := tmp_path / ".dvc/tmp/exps/one", range(30))
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    settings = CorpusSettings(sources=[{"path": "m.jsonl", "split": "train"}], workers=1)
    with chdir(copy):
        clean.run(SimpleNamespace(corpus=settings))
        index.run(SimpleNamespace(corpus=settings))
    add_clips(tmp_path, range(30))
    assert build("m.jsonl") == {f"n {n}": "train" for n in range(30)} | before


def test_a_damaged_file_is_not_taken_for_an_empty_one(build, tmp_path):
    (tmp_path / "splits.parquet").write_bytes(b"")
    add_clips(tmp_path, range(3))
    with pytest.raises(UserError, match="Restore it from git"):
        build("m.jsonl")


def test_a_corpus_out_of_dvcs_run_cache_loses_no_split(new_project):
    root = new_project.root
    new_project.set("corpus", {"sources": ["*.jsonl"], **SHARES})
    add_clips(root, range(20), "a.jsonl")
    new_project.repro("index")
    new_project.command("git", "add", "-A")
    new_project.command("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "a")
    add_clips(root, range(20, 60), "b.jsonl")
    new_project.command("git", "add", "-A")
    new_project.command("dvc", "exp", "run", "--temp", "index")
    shutil.rmtree(root / "data/splits", ignore_errors=True)  # As if it had run on another machine.

    assert new_project.repro("index") == []
    before = splits_in(root)
    add_clips(root, range(60, 120), "c.jsonl")
    new_project.repro("index")

    assert len(before) == 60 and before.items() < splits_in(root).items()
