"""`speechmill score`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from speechmill.cli import options
from speechmill.text.terms import read_terms

app = typer.Typer()


@app.command()
def score(
    reference: Annotated[Path, typer.Argument(metavar="REF", help="Lines of an id and a text.")],
    hypothesis: Annotated[Path, typer.Argument(metavar="HYP", help="The same, in any order.")],
    language: Annotated[str | None, typer.Option(help="As `hi`; guessed if not given.")] = None,
    normalize: Annotated[
        bool, typer.Option(help="Ignore case, punctuation and other ways of writing.")
    ] = True,
    against: Annotated[
        Path | None, typer.Option(metavar="HYP2", help="Another model's file, for a paired test.")
    ] = None,
    speakers: Annotated[
        Path | None, typer.Option(help="Lines of id<TAB>speaker, to resample by speaker.")
    ] = None,
    ref_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="REF's column, if it has several.")
    ] = None,
    hyp_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The same for HYP and HYP2.")
    ] = None,
    equivalences: options.Equivalences = None,
    across_scripts: options.AcrossScripts = False,
    terms: Annotated[
        Path | None, typer.Option(help="A file of terms, one to a line, to score apart.")
    ] = None,
    like_whisper: Annotated[
        bool, typer.Option("--like-whisper", help="Use Whisper's English normaliser instead.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Word and character error rates, with 95% intervals."""
    from speechmill.evaluation.errors.score_files import format_scores, score_files
    from speechmill.params.scoring import scoring_rules
    from speechmill.text.languages import Languages

    result = score_files(
        reference,
        hypothesis,
        against=against,
        speakers=speakers,
        language=None if language is None else Languages().require(language, "--language").code,
        normalized=normalize,
        rules=scoring_rules(equivalences, across_scripts),
        like_whisper=like_whisper,
        terms=read_terms(terms),
        reference_column=ref_column,
        hypothesis_column=hyp_column,
    )
    if as_json:
        print(json.dumps(result, indent=2, ensure_ascii=False))
    else:
        print(format_scores(result, hypothesis, against))
