"""Downloads a release into a folder, verified, without touching anything else."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, sha256_file
from speechmill.base.progress import progress
from speechmill.release import catalog
from speechmill.release.card import model_card
from speechmill.release.catalog import CARD, MANIFEST, Manifest
from speechmill.release.converted_forms import stored_forms
from speechmill.release.store import Store

EXPORT = "export"


def choose_version(store: Store, name: str, version: str | None) -> str:
    """The one that a user means; by default, the live one."""
    if version is not None:
        return catalog.find_version(store, name, version)
    if live := catalog.read_pointer(store, name)[0]:
        return live.version
    raise catalog.never_published(store, name)


def require_form(store: Store, name: str, version: str, form: str) -> None:
    if form != EXPORT and form not in (forms := stored_forms(store, name, version)):
        raise UserError(
            f'{name} {version} has no form "{form}"; choose from: {", ".join([EXPORT, *forms])}.'
        )


def pull(
    store: Store, name: str, out: Path, version: str | None = None, form: str | None = EXPORT
) -> str:
    """Puts the live release, or `version`, in `out`, and returns its version.

    `form` is the export or one converted form. None is the export with every form in a subfolder.
    No file appears in `out` until all have passed their checksums.
    """
    version = choose_version(store, name, version)
    if form is not None:
        require_form(store, name, version, form)
    others = stored_forms(store, name, version) if form is None else []
    place = version if form in (None, EXPORT) else f"{version}/{form}"
    digests: dict[str, str] = {}
    total_mb = 0.0
    for inner in ("", *(f"{other}/" for other in others)):
        part = f"{place}/{inner}".removesuffix("/")
        manifest, manifest_bytes = catalog.read_manifest(store, name, part)
        total_mb += catalog.stored_bytes(store, name, part, manifest) / 1e6
        files = {**manifest.files, MANIFEST: hashlib.sha256(manifest_bytes).hexdigest()}
        digests |= {inner + file: digest for file, digest in files.items()}
    outdated = _outdated_card(out, digests)
    wanted = [f for f, digest in digests.items() if f in outdated or not _is_there(out, f, digest)]

    existed = out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=".pull-", dir=out) as aside,
            progress(f"Pulling {name}/{place} (MB)", total_mb) as advance,
        ):
            for file in wanted:
                key, path = f"{name}/{place}/{file}", Path(aside, file)
                store.get_file(key, path, lambda received: advance(received / 1e6))
                if file == CARD and place == version and sha256_file(path) != digests[file]:
                    manifest = catalog.read_manifest(store, name, version)[0]
                    path.write_bytes(model_card(name, version, manifest))
                if sha256_file(path) != digests[file]:
                    raise UserError(
                        f"{store.url(key)} fails its checksum, so nothing was pulled. Publish "
                        "that model again to mend it, or pull another --version."
                    )
            for file in wanted:
                (out / file).parent.mkdir(parents=True, exist_ok=True)
                Path(aside, file).rename(out / file)
    finally:
        if not existed:
            with suppress(OSError):
                out.rmdir()  # Succeeds only if the pull failed and left it empty.
    return version


def _outdated_card(out: Path, digests: dict[str, str]) -> tuple[str, ...]:
    """The card and the manifest, if `out` has this release from before its licence was stated."""
    with suppress(UserError, OSError):
        old = Manifest.decode((out / MANIFEST).read_bytes(), str(out)).files
        card = old.pop(CARD, None)
        is_unedited = sha256_file(out / CARD) == card
        if is_unedited and card != digests.get(CARD) and old.items() <= digests.items():
            return CARD, MANIFEST
    return ()


def _is_there(out: Path, file: str, digest: str) -> bool:
    """Raises if writing `file` would replace something of the user's, or leave `out` by a link."""
    target = out / file
    in_the_way = [
        path
        for path in (out / parent for parent in Path(file).parents)
        if (path != out and path.is_symlink()) or (path.exists() and not path.is_dir())
    ]
    if not in_the_way and not os.path.lexists(target):
        return False
    if not in_the_way and target.is_file() and sha256_file(target) == digest:
        return True
    raise UserError(
        f"{(in_the_way or [target])[0]} exists and is not part of this release. Nothing was "
        "changed; pull into a new folder."
    )


def cached_release(store: Store, name: str, version: str | None, form: str = EXPORT) -> Path:
    """In the user's cache, where files that pass their checksums are not fetched again."""
    version = choose_version(store, name, version)
    require_form(store, name, version, form)
    folder = user_cache_path("speechmill") / fingerprint(store.url(name)) / f"{version}-{form}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        pull(store, name, folder, version, form)
    return folder
