"""`speechmill compare`."""

from pathlib import Path
from typing import Annotated

import typer

from speechmill.base.errors import UserError
from speechmill.cli import options
from speechmill.text.terms import read_terms

app = typer.Typer()


@app.command()
def compare(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Folders or hub ids. In a project also entries, releases (M@v2) and experiments.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder for ranking.json and the page.")],
    source: Annotated[
        str | None, typer.Option("--on", metavar="SOURCE", help="By default, the test split.")
    ] = None,
    language: options.Language = None,
    audio_root: options.AudioRoot = None,
    manifest_format: options.Format = None,
    column: options.Columns = None,
    setting: options.CorpusKeys = None,
    beams: options.Beams = 1,
    terms: options.TermsFile = None,
    batch_seconds: options.BatchSeconds = 50,
    max_samples: Annotated[int | None, typer.Option(min=1, help="Spread over SOURCE.")] = None,
    slices: Annotated[
        list[str] | None, typer.Option("--slice", help="A column to compare by, such as gender.")
    ] = None,
    processes: options.Processes = 1,
    equivalences: options.Equivalences = None,
    across_scripts: options.AcrossScripts = False,
    spellings: options.Spellings = None,
) -> None:
    """Rank models on the same utterances, and show what each mended and broke."""
    from speechmill.comparing.command import PAGE, compare_models
    from speechmill.comparing.page import format_ranking
    from speechmill.params.entry import EvaluateSettings
    from speechmill.params.scoring import scoring_rules

    reading = language, audio_root, manifest_format, column, setting
    if source is None and any(reading):
        raise UserError("Options that say how to read a source need one. Name it with --on.")
    corpus = None if source is None else options.corpus_settings(source, *reading)
    settings = EvaluateSettings(
        beams=beams,
        batch_seconds=batch_seconds,
        max_samples=max_samples,
        slices=tuple(slices or ()),
    )
    rules = scoring_rules(equivalences, across_scripts, spellings)
    ranking = compare_models(models, corpus, out, settings, rules, processes, read_terms(terms))
    print(format_ranking(ranking))
    print(f"See {out / PAGE}")
