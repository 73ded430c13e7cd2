"""`speechmill audit`, `label` and `align`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from speechmill.base.errors import UserError
from speechmill.base.progress import clock
from speechmill.cli import options
from speechmill.text.terms import read_terms

if TYPE_CHECKING:
    from speechmill.inference.runner import Runner

app = typer.Typer()

Out = Annotated[Path, typer.Option(help="The folder for manifest.parquet. It is then a source.")]
MaxSeconds = Annotated[float, typer.Option(min=1, help="Longer audio is cut at pauses.")]
RanksOf = Annotated[
    str | None, typer.Option(help="An entry of params.yaml, whose hosts or Slurm job to run on.")
]


@app.command()
def audit(
    model: options.Model,
    source: options.Source,
    out: Annotated[Path, typer.Option(help="The folder for audit.parquet and the review page.")],
    language: options.Language = None,
    audio_root: options.AudioRoot = None,
    manifest_format: options.Format = None,
    column: options.Columns = None,
    setting: options.CorpusKeys = None,
    recipe: options.Recipe = None,
    threshold: Annotated[
        float | None, typer.Option(help="The suspicion above which a row is flagged; 3.5.")
    ] = None,
    disturb: Annotated[
        bool | None,
        typer.Option(
            help="Score a changed copy of each clip; by default, if MODEL memorised them."
        ),
    ] = None,
    batch_seconds: options.BatchSeconds = 50,
    processes: options.Processes = 1,
) -> None:
    """Find wrong transcripts, and silent, clipped or duplicate audio."""
    from speechmill.base.settings import parse_settings
    from speechmill.curation.audit.command import audit_source
    from speechmill.curation.audit.summary import REVIEW, ROWS, describe_audit
    from speechmill.params.auditing import AuditSettings

    given = {} if threshold is None else {"threshold": threshold}
    threshold = parse_settings(AuditSettings, given, file="Options").threshold
    corpus = options.corpus_settings(source, language, audio_root, manifest_format, column, setting)
    runner = _runner(model, recipe, batch_seconds, processes)
    summary = audit_source(runner, corpus, out, threshold=threshold, disturb=disturb)
    print(*describe_audit(summary), f"See {out / ROWS}, or listen in {out / REVIEW}", sep="\n")


@app.command()
def label(
    model: options.Model,
    source: options.Source,
    out: Out,
    language: options.Language = None,
    languages: Annotated[
        str | None, typer.Option(help="Without --language: those to choose among, as in hi,en.")
    ] = None,
    min_confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="To keep a row; 0.6.")
    ] = None,
    max_seconds: MaxSeconds = 30.0,
    track: options.Track = None,
    audio_root: options.AudioRoot = None,
    manifest_format: options.Format = None,
    column: options.Columns = None,
    setting: options.CorpusKeys = None,
    recipe: options.Recipe = None,
    beams: options.Beams = 1,
    terms: options.TermsFile = None,
    batch_seconds: options.BatchSeconds = 50,
    processes: options.Processes = 1,
    ranks_of: RanksOf = None,
) -> None:
    """Transcribe audio that has no text, into a source to train on."""
    from speechmill.curation.label.command import label_source
    from speechmill.curation.label.recordings import MIN_CONFIDENCE, LabelOptions
    from speechmill.modeling.judge import public_name

    corpus = options.corpus_settings(source, language, audio_root, manifest_format, column, setting)
    runner = _runner(model, recipe, batch_seconds, processes, ranks_of, beams, terms)
    among = [name.strip() for name in (languages or "").split(",") if name.strip()]
    least = MIN_CONFIDENCE if min_confidence is None else min_confidence
    asked = LabelOptions(public_name(model), among, least, max_seconds)
    labels = label_source(runner, corpus, out, asked, track)
    print(f"Wrote {labels.rows:,} rows, {clock(labels.seconds)} of audio, to {out}")
    print(labels.left_out(out))


@app.command()
def align(
    model: options.Model,
    audio: Annotated[Path, typer.Argument(help="A recording of any length.")],
    text: Annotated[Path, typer.Argument(help="Subtitles, or text with a sentence to a line.")],
    language: Annotated[str, typer.Option(help="The language spoken.")],
    out: Out,
    min_confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="To accept a segment; 0.4.")
    ] = None,
    min_seconds: Annotated[float, typer.Option(min=0.01, help="Of a segment.")] = 0.1,
    max_seconds: MaxSeconds = 30.0,
    speaker: Annotated[str | None, typer.Option(help="For every segment.")] = None,
    track: options.Track = None,
    recipe: options.Recipe = None,
    batch_seconds: options.BatchSeconds = 50,
    processes: options.Processes = 1,
    ranks_of: RanksOf = None,
) -> None:
    """Cut a long recording and its imperfect text into segments to train on."""
    from speechmill.curation.align.command import align_recording
    from speechmill.curation.align.cuts import MIN_CONFIDENCE, Limits

    if min_seconds >= max_seconds:
        raise UserError("--min-seconds must be less than --max-seconds.")
    least = MIN_CONFIDENCE if min_confidence is None else min_confidence
    runner = _runner(model, recipe, batch_seconds, processes, ranks_of)
    limits = Limits(least, min_seconds, max_seconds)
    segments = align_recording(runner, audio, text, language, out, limits, speaker, track)
    print(f"Wrote {segments.rows:,} segments, {clock(segments.seconds)} of audio, to {out}")
    print(segments.left_out(out))


def _runner(
    model: str,
    recipe: str | None,
    batch_seconds: int,
    processes: int,
    ranks_of: str | None = None,
    beams: int = 1,
    terms: Path | None = None,
) -> "Runner":
    from speechmill.inference.runner import Runner
    from speechmill.params.config import load_params
    from speechmill.params.entry import EvaluateSettings

    if ranks_of and processes > 1:
        raise UserError("Give --processes or --ranks-of, not both.")
    train = load_params().model(ranks_of).train if ranks_of else None
    settings = EvaluateSettings(beams=beams, batch_seconds=batch_seconds)
    return Runner.open(
        model, recipe, evaluate=settings, processes=processes, train=train, terms=read_terms(terms)
    )
