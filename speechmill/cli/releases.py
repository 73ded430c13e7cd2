"""`speechmill releases`, `pull` and `rollback`."""

import os
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from speechmill.base.errors import UserError
from speechmill.base.paths import find_root

if TYPE_CHECKING:
    from speechmill.release.store import Store

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="MODEL", help="An entry under `models:`.")]
Url = Annotated[
    str | None,
    typer.Option(help="A folder or s3://bucket/prefix, in place of the project's publish.url."),
]


@app.command()
def releases(name: Name, url: Url = None) -> None:
    """List a model's releases, oldest first, and mark the live one."""
    from speechmill.evaluation.scoring import normalizer_of
    from speechmill.release import catalog
    from speechmill.release.card import percent
    from speechmill.release.converted_forms import stored_forms
    from speechmill.release.milestones import stored_checkpoints

    store = open_releases(url)
    live, _ = catalog.read_pointer(store, name)
    versions, checkpoints = catalog.list_versions(store, name), stored_checkpoints(store, name)
    marks = {**dict.fromkeys(live.rolled_back, "rolled back"), live.version: "live"} if live else {}
    if not versions and not checkpoints:
        raise catalog.never_published(store, name)
    row = "{:<18} {:<25} {:>7} {:>7}  {}"
    print(row.format("version", "published", "WER", "CER", "").rstrip())
    manifests = {version: catalog.read_manifest(store, name, version)[0] for version in versions}
    normalizers = {version: normalizer_of(found.metrics) for version, found in manifests.items()}
    for version, manifest in manifests.items():
        rates = (percent(manifest.metrics.get(key)) for key in ("wer", "cer"))
        forms = ", ".join(stored_forms(store, name, version))
        remarks = f"{marks.get(version, '')} {forms and f'(also as {forms})'}".strip()
        if len({*normalizers.values()}) > 1:  # Their rates cannot be compared.
            remarks = f"{remarks} (normaliser {normalizers[version]})".strip()
        print(row.format(version, manifest.published_at, *rates, remarks).rstrip())
    if checkpoints:
        print("\ncheckpoint", *checkpoints, sep="\n")


@app.command()
def pull(
    name: Name,
    out: Annotated[Path, typer.Option(help="The folder to fill. Nothing in it is overwritten.")],
    version: Annotated[str | None, typer.Option(help="As v2; by default the live one.")] = None,
    form: Annotated[
        str | None, typer.Option(help="Only this: export, or a converted form such as ct2-int8.")
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="In place of a release: one that `releases` lists.")
    ] = None,
    url: Url = None,
) -> None:
    """Download a release and verify its checksums."""
    from speechmill.release.milestones import fetch_checkpoint
    from speechmill.release.pull import pull

    if checkpoint is None:
        print(f"Pulled {name} {pull(open_releases(url), name, out, version, form)} into {out}")
        return
    if version is not None or form is not None:
        raise UserError(f"Give {'--form' if form else '--version'} or --checkpoint, not both.")
    if os.path.lexists(out):
        raise UserError(f"{out} exists. Pull a checkpoint into a new folder.")
    fetch_checkpoint(open_releases(url), name, checkpoint, out)
    print(f"Pulled {name} {checkpoint} into {out}")


@app.command()
def rollback(
    name: Name,
    to: Annotated[str | None, typer.Option(help="As v2; by default the one live before.")] = None,
    url: Url = None,
) -> None:
    """Make an earlier release the live one. Nothing is deleted."""
    from speechmill.release.publish import rollback
    from speechmill.reporting.tracking import set_champion

    store = open_releases(url)
    version = rollback(store, name, to)
    print(f"{name} {version} is live: {store.url(f'{name}/{version}')}", flush=True)
    if url is None:  # Otherwise there may be no project, or it may be another's store.
        with chdir(find_root()):
            set_champion(store, name, version)


def open_releases(url: str | None, *, patient: bool = True) -> "Store":
    from speechmill.base.settings import parse_settings
    from speechmill.params.publishing import PublishSettings
    from speechmill.release.store import open_store

    if url is not None:
        url = parse_settings(PublishSettings, {"url": url}, file="--url").url
        return open_store(url, Path(), patient=patient)
    from speechmill.params.config import load_params

    root = find_root()
    return open_store(load_params(root).publish.url, root, patient=patient)
