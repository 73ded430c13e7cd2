"""A rollback holds for the weights, whatever else in the export has changed."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from speechmill.release.catalog import Verdict
from speechmill.release.publish import publish, rollback
from speechmill.release.weights import fingerprint_weights


def export(folder, seed, run="first", metadata=None, sharded=False):
    folder.mkdir()
    tensors = dict(zip("ab", np.random.default_rng(seed).normal(size=(2, 5)), strict=True))
    parts = [{key: value} for key, value in tensors.items()] if sharded else [tensors]
    for number, part in enumerate(parts):
        save_file(part, folder / f"model-{number}.safetensors", metadata)
    (folder / "speechmill.json").write_text(json.dumps({"fingerprint": run}))
    return folder


def release(store, folder):
    return publish(store, "m", folder, metrics={}, lineage={})


def as_the_first_release_wrote_it(store, version):
    stored = store.read(key := f"m/{version}/manifest.json")
    manifest = {key: value for key, value in json.loads(stored).items() if key != "weights"}
    assert store.swap(key, stored, json.dumps(manifest).encode())


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_rolled_back_weights_stay_out_however_they_are_packed(store, tmp_path, is_old):
    good, bad = (release(store, export(tmp_path / str(seed), seed)).live for seed in (1, 2))
    if is_old:
        as_the_first_release_wrote_it(store, bad)
    rollback(store, "m")
    before = store.list("")

    changes = [{"run": "after a comment"}, {"metadata": {"by": "a newer one"}}, {"sharded": True}]
    for number, change in enumerate(changes):
        again = release(store, export(tmp_path / f"again-{number}", 2, **change))
        assert (again.outcome, again.live) == ("refused", good)
        assert f"`speechmill rollback m --to {bad}` lifts the hold" in again.verdict.reasons[0]
    assert store.list("") == before

    assert release(store, export(tmp_path / "other", 3)).outcome == "published"
    assert release(store, tmp_path / "again-0").outcome == "refused"
    rollback(store, "m", bad)
    assert release(store, tmp_path / "again-0").outcome == "unchanged"


@pytest.mark.parametrize("is_old", [False, True])
def test_the_live_weights_are_never_published_again(store, tmp_path, is_old):
    def ask(folder, run, judge):
        return publish(store, "m", folder, metrics={}, lineage={"fingerprint": run}, judge=judge)

    def finding(differing):
        return lambda live: Verdict(comparison={"differing": differing})

    live = ask(export(tmp_path / "first", 1), "first", finding(0)).live
    if is_old:
        as_the_first_release_wrote_it(store, live)
    before = store.list("")
    again = export(tmp_path / "again", 1, "renamed", {"by": "a newer one"}, sharded=True)
    (again / "trained-audio.parquet").write_bytes(b"a file that exports did not have")

    same_run = ask(again, "first", lambda live: pytest.fail("It needs no verdict."))
    for receipt in (same_run, ask(again, "renamed", finding(0))):
        assert (receipt.outcome, receipt.live, store.list("")) == ("unchanged", live, before)
    assert ask(again, "another", finding(3)).outcome == "published"
    (again / "language_model.arpa.gz").write_bytes(b"the same run, with a language model")
    assert ask(again, "another", finding(0)).outcome == "unchanged"
    assert ask(again, "another", finding(3)).outcome == "published"


@pytest.mark.parametrize("store", ["folder"], indirect=True)
def test_deleting_a_rolled_back_release_neither_lifts_its_hold_nor_stops_others(store, tmp_path):
    _, bad = (release(store, export(tmp_path / str(seed), seed)).live for seed in (1, 2))
    rollback(store, "m")
    assert release(store, export(tmp_path / "3", 3)).outcome == "published"
    shutil.rmtree(store.folder / "m" / bad)
    assert release(store, tmp_path / "2").outcome == "refused"
    assert release(store, export(tmp_path / "4", 4)).outcome == "published"


def test_a_nemo_archive_counts_by_its_tensors_and_not_its_configuration(tmp_path):
    import torch

    def weights(value, config):
        torch.save({"w": torch.full((3,), value, dtype=torch.bfloat16)}, saved := io.BytesIO())
        with tarfile.open(tmp_path / "model.nemo", "w") as tar:
            for name, data in (("config.yaml", config), ("weights.ckpt", saved.getvalue())):
                member = tarfile.TarInfo(f"./model_{name}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        return fingerprint_weights(tmp_path, ["model.nemo"])

    assert weights(1, b"a: 1") == weights(1, b"a: 22") != weights(2, b"a: 1")
