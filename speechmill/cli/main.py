"""Gathers the commands into one program."""

import typer

from speechmill.base.errors import exit_on_user_error
from speechmill.base.startup import end_quickly
from speechmill.cli import (
    compare,
    convert,
    corpus,
    curation,
    host,
    models,
    plan,
    project,
    rehearse,
    releases,
    score,
    serve,
)

app = typer.Typer(
    help="Take speech corpora to trained, evaluated and published models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (
    project,
    corpus,
    plan,
    rehearse,
    models,
    curation,
    convert,
    score,
    compare,
    serve,
    releases,
):
    app.add_typer(module.app)
app.add_typer(host.app)


def main() -> None:
    end_quickly()
    with exit_on_user_error():
        app()
