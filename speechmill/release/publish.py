"""Makes an export the live release of a model, or rolls a release back."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from speechmill.base.environment import unpublished_experiment
from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, sha256_file
from speechmill.base.progress import progress
from speechmill.conversion.stock.calls import export_call
from speechmill.params.decoding import only_decodes
from speechmill.release import catalog
from speechmill.release.card import model_card
from speechmill.release.catalog import CARD, MANIFEST, Manifest, Pointer, Verdict
from speechmill.release.converted_forms import upload_form
from speechmill.release.receipt import Receipt, how_to_lift_hold
from speechmill.release.store import Store
from speechmill.release.weights import fingerprint_weights, has_weights
from speechmill.runtimes.converted import Converted
from speechmill.text import terms

# Decides on a new export, given the live version, or None before the first release.
Gate = Callable[[str | None], Verdict]


def publish(
    store: Store,
    name: str,
    export: Path,
    *,
    metrics: dict[str, Any],
    lineage: dict[str, Any],
    judge: Gate = lambda live: Verdict(),
    converted: Sequence[Path] = (),
) -> Receipt:
    """Asks the gate (`judge`), uploads the files, writes their manifest, then moves `latest.json`.

    Safe to kill and to repeat: files with the same content keep their version and first manifest,
    and the live release's weights stay that release, whatever files are exported with them.
    Under `dvc exp run` it only asks the gate, and writes nothing to the store.
    `converted` has the folder of each converted form.
    """
    catalog.read_pointer(store, name)  # A damaged pointer is reported before any long work.
    stamps = _stamp_files(export)
    if not stamps:
        raise UserError(f"{export} holds no model. Run `dvc repro train@{name}` first.")
    if clash := stamps.keys() & {MANIFEST, CARD}:
        raise UserError(f"{export / min(clash)} would clash with the release's own. Rename it.")
    files = {file: sha256_file(export / file) for file in stamps}
    content, weights = fingerprint(files)[:12], fingerprint_weights(export, files)
    forms = {folder: Converted.load(folder) for folder in converted}
    while True:  # Repeats, gate included, whenever another publisher moves the pointer first.
        pointer, seen = catalog.read_pointer(store, name)
        live = pointer.version if pointer else None
        version = _version_for(store, name, content)
        has_live_weights = bool(live) and (
            version == live or has_weights(store, name, str(live), files, weights)
        )
        if version == live or (
            has_live_weights
            and _is_of_run(store, name, str(live), lineage)
            and _decodes_alike(store, name, str(live), files)
        ):
            verdict = Verdict()
        elif pointer and (held := _rolled_back(store, name, pointer, files, weights)):
            reason = f"It has the weights of {held}, which was rolled back."
            verdict = Verdict([f"{reason} {how_to_lift_hold(name, held)}"])
        else:
            verdict = judge(live)
        # The same weights are another model only if they write other texts, as with a new
        # language model, or carry other terms, which no test row need say.
        is_live = (
            has_live_weights
            and not verdict.has_other_texts
            and _has_same_terms(store, name, str(live), files)
        )
        if experiment := unpublished_experiment():
            same = Verdict(notes=["It is the live model itself."])
            return Receipt("experiment", live, same if is_live else verdict, experiment)
        if is_live and version != live:
            for folder, form in forms.items():
                upload_form(store, name, str(live), form.form, folder)
            _renew_card(store, name, str(live), lineage)
            return Receipt("unchanged", live, Verdict(notes=["It has this export's weights."]))
        if verdict.reasons:
            return Receipt("refused" if verdict.decided else "undecided", live, verdict)
        _upload(store, f"{name}/{version}", export, stamps)  # Also repairs a damaged live one.
        for folder, form in forms.items():
            upload_form(store, name, version, form.form, folder)
        about = Manifest(
            files=files,
            weights=weights,
            metrics=metrics,
            lineage=lineage,
            gate=asdict(verdict),
            usage=export_call(export, name),
            converted={f.form: {"runtime": f.runtime, **f.check} for f in forms.values()},
        )
        _seal(store, name, version, about)
        if version == live:
            return Receipt("unchanged", live, verdict)
        after = pointer.followed_by(version) if pointer else Pointer(version=version)
        if catalog.move_pointer(store, name, seen, after):
            return Receipt("published", version, verdict)
        if catalog.read_pointer(store, name)[1] == seen:
            raise UserError(
                f"{store.url(name)} refuses conditional writes, which publishing needs."
            )


def rollback(store: Store, name: str, to: str | None = None) -> str:
    """Points `latest.json` at the version that was live before, or at `to`. Deletes nothing."""
    live, seen = catalog.read_pointer(store, name)
    if live is None:
        raise catalog.never_published(store, name)
    if to is None and not live.previous:
        raise UserError(
            f"No release of {name} was live before {live.version}. To choose one, see "
            f"`speechmill releases {name}` and use --to."
        )
    version = live.previous[-1] if to is None else catalog.find_version(store, name, to)
    catalog.stored_bytes(store, name, version, catalog.read_manifest(store, name, version)[0])
    if not catalog.move_pointer(store, name, seen, live.returned_to(version)):
        raise UserError(
            f"Someone has just changed the live version of {name}. See "
            f"`speechmill releases {name}`, then try again."
        )
    return version


def _is_of_run(store: Store, name: str, version: str, lineage: dict[str, Any]) -> bool:
    theirs = catalog.read_manifest(store, name, version)[0].lineage
    return theirs.get("fingerprint") == lineage.get("fingerprint")


def _decodes_alike(store: Store, name: str, version: str, files: dict[str, str]) -> bool:
    """One run is exported again with each new language model."""
    theirs = catalog.read_manifest(store, name, version)[0].files
    return not any(only_decodes(Path(file)) for file, _ in theirs.items() ^ files.items())


def _has_same_terms(store: Store, name: str, version: str, files: dict[str, str]) -> bool:
    theirs = catalog.read_manifest(store, name, version)[0].files
    return theirs.get(terms.FILE) == files.get(terms.FILE)


def _rolled_back(
    store: Store, name: str, pointer: Pointer, files: dict[str, str], weights: str
) -> str | None:
    """The rolled-back version that has an export's files, or else its weights."""
    same_files = (v for v in pointer.rolled_back if v.endswith(f"-{fingerprint(files)[:12]}"))
    same_weights = (v for v in pointer.rolled_back if has_weights(store, name, v, files, weights))
    return next(same_files, None) or next(same_weights, None)


def _stamp_files(export: Path) -> dict[str, tuple[int, int]]:
    """Each file's size and time of change, by its relative path."""
    stats = {path: path.stat() for path in sorted(export.rglob("*")) if path.is_file()}
    return {
        path.relative_to(export).as_posix(): (stat.st_size, stat.st_mtime_ns)
        for path, stat in stats.items()
    }


def _version_for(store: Store, name: str, content: str) -> str:
    versions = catalog.list_versions(store, name, unfinished=True)
    for version in versions:
        if version.endswith(f"-{content}"):
            return version
    return f"v{max(map(catalog.version_count, versions), default=0) + 1}-{content}"


def _upload(store: Store, folder: str, export: Path, stamps: dict[str, tuple[int, int]]) -> None:
    def require_unchanged() -> None:
        if _stamp_files(export) != stamps:
            raise UserError(f"{export} changed while it was being published. Publish it again.")

    require_unchanged()
    with progress(f"Publishing {folder} (MB)", sum(s[0] for s in stamps.values()) / 1e6) as advance:
        for file in stamps:
            store.put_file(f"{folder}/{file}", export / file, lambda sent: advance(sent / 1e6))
    require_unchanged()


def _seal(store: Store, name: str, version: str, manifest: Manifest) -> None:
    """Writes the card and then the manifest. Of two publishers of one export, the first wins."""
    folder = f"{name}/{version}"
    card_key = f"{folder}/{CARD}"
    if store.read(f"{folder}/{MANIFEST}") is not None:
        _renew_card(store, name, version, manifest.lineage)
        return
    if store.read(card_key) is None:
        store.swap(card_key, None, model_card(name, version, manifest))
    if (stored := store.read(card_key)) is None:
        raise UserError(f"{store.url(card_key)} could not be written. Publish it again.")
    manifest.files[CARD] = hashlib.sha256(stored).hexdigest()
    manifest.published_at = datetime.now(UTC).isoformat(timespec="seconds")
    store.swap(f"{folder}/{MANIFEST}", None, manifest.encode())
    catalog.read_manifest(store, name, version)


def _renew_card(store: Store, name: str, version: str, lineage: dict[str, Any]) -> None:
    """Mends a damaged card, and gives a release the licence that was stated after it.

    The manifest changes first. `pull` writes the card from it, so a kill in between is harmless.
    """
    manifest, seen = catalog.read_manifest(store, name, version)
    card_key, licence = f"{name}/{version}/{CARD}", lineage.get("license")
    stored = store.read(card_key)
    digest = None if stored is None else hashlib.sha256(stored).hexdigest()
    if licence not in (None, manifest.lineage.get("license")):
        manifest.lineage["license"] = licence
        if "base_model" in lineage and _is_of_run(store, name, version, lineage):
            manifest.lineage["base_model"] = lineage["base_model"]
    elif manifest.files.get(CARD) in (None, digest):
        return
    card = model_card(name, version, manifest)
    manifest.files[CARD] = hashlib.sha256(card).hexdigest()
    renewed = manifest.encode()
    if renewed == seen or store.swap(f"{name}/{version}/{MANIFEST}", seen, renewed):
        store.swap(card_key, stored, card)
