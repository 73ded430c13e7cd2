"""`speechmill host`."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, sha256_file
from speechmill.base.paths import enclosing_root
from speechmill.cli import options
from speechmill.cli.releases import Url, open_releases
from speechmill.host.settings import KEY_VARIABLE, HostSettings
from speechmill.text.terms import read_terms

app = typer.Typer()


@app.command()
def host(
    model: Annotated[
        str, typer.Argument(help="An entry, for its live release; a model's folder; or a hub id.")
    ],
    url: Url = None,
    form: Annotated[
        str | None, typer.Option(help="A converted form of the release, such as ct2-int8.")
    ] = None,
    address: Annotated[
        str, typer.Option("--address", "--host", help=f"Any but loopback needs {KEY_VARIABLE}.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    language: Annotated[str | None, typer.Option(help="For requests that name none.")] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="At once. Any more are answered with 429.")
    ] = HostSettings.max_requests,
    max_mb: Annotated[int, typer.Option(min=1, help="Of an upload.")] = HostSettings.max_mb,
    max_seconds: Annotated[
        int, typer.Option(min=1, help="Of an upload.")
    ] = HostSettings.max_seconds,
    recipe: options.Recipe = None,
    beams: options.Beams = 1,
    terms: options.TermsFile = None,
    batch_seconds: options.BatchSeconds = 50,
    device: options.Device = None,
) -> None:
    """Serve a model with OpenAI's audio API, and follow its live release."""
    from speechmill.base.s3.settings import variables
    from speechmill.host.following import following
    from speechmill.host.served import Host
    from speechmill.host.server import bind, make_server, url_of
    from speechmill.modeling.opening import open_model
    from speechmill.release.pull import EXPORT

    settings = HostSettings(
        key=variables().get(KEY_VARIABLE, ""),
        language=language,
        recipe=recipe,
        device=device,
        beams=beams,
        terms=read_terms(terms),
        batch_seconds=batch_seconds,
        max_requests=max_requests,
        max_mb=max_mb,
        max_seconds=max_seconds,
    )
    with bind(address, port, settings.key) as listener, ExitStack() as stack:
        if url is not None or _is_entry(model):
            state, store = Host(model, settings), open_releases(url, patient=False)
            stack.enter_context(following(state, store, form or EXPORT))
        elif form is not None:
            raise UserError("--form chooses among a release's forms. Name an entry, or give --url.")
        else:
            stored, path = open_model(model, recipe), Path(model).expanduser()
            state = Host(path.resolve().name if path.exists() else model, settings)
            state.serve(stored, _version_of(stored.folder))
        server = make_server(state)
        listener.listen()
        print(f"{state.name} {state.served.version} is at {url_of(listener)}", flush=True)
        with suppress(KeyboardInterrupt):  # Raised again once the open requests are answered.
            server.run([listener])


def _is_entry(model: str) -> bool:
    """Even if a folder has that name, as a pulled release often does. `./name` is the folder."""
    from speechmill.params.config import load_params

    root = enclosing_root()
    return root is not None and "/" not in model and model in load_params(root).models


def _version_of(model: Path) -> str:
    """A hash of its files. For an export, that is how the version of its release ends."""
    from speechmill.release.catalog import CARD, MANIFEST

    files = (file for file in model.rglob("*") if file.is_file()) if model.is_dir() else [model]
    digests = {file.relative_to(model).as_posix(): sha256_file(file) for file in files}
    return fingerprint({k: v for k, v in digests.items() if k not in (CARD, MANIFEST)})[:12]
