"""`speechmill transcribe`, `speak`, `evaluate`, `export` and `report`."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from speechmill.base.errors import UserError
from speechmill.base.paths import REPORT, find_root, nearest_root
from speechmill.cli import options
from speechmill.text.terms import read_terms

app = typer.Typer()


@app.command()
def transcribe(
    model: options.Model,
    audio: Annotated[list[Path], typer.Argument(help="Audio or video files, or folders.")],
    language: Annotated[str | None, typer.Option(help="Detected, if not given.")] = None,
    kind: Annotated[
        Literal["tsv", "json", "srt", "vtt"],
        typer.Option("--format", case_sensitive=False, help="json has word times and confidence."),
    ] = "tsv",
    out: Annotated[Path | None, typer.Option(help="A folder, for a file per recording.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the transcripts that --out has.")
    ] = False,
    track: options.Track = None,
    recipe: options.Recipe = None,
    beams: options.Beams = 1,
    terms: options.TermsFile = None,
    batch_seconds: options.BatchSeconds = 50,
    device: options.Device = None,
) -> None:
    """Print `path<TAB>text` for each file, or JSON or subtitles."""
    from speechmill.inference import transcript_files as files
    from speechmill.modeling.opening import open_model

    def transcripts(paths: list[Path]) -> files.Transcripts:
        stored = open_model(model, recipe)
        code = None if language is None else stored.language_code(language)
        recogniser = replace(
            stored.recogniser(device).with_terms(listed),
            beams=beams,
            batch_seconds=batch_seconds,
            detail="text" if kind == "tsv" else "times",
        )
        return files.transcripts_of(recogniser, paths, code, track)

    found, listed = files.find_audio(audio), read_terms(terms)
    if out:
        targets = files.output_files(found, out, kind)
        if targets := targets if overwrite else files.still_to_write(targets):
            files.write_files(transcripts([*targets]), targets, kind)
        print(f"Wrote {len(targets):,} {kind} files to {out}")
        return
    if kind in ("srt", "vtt") and len(found) > 1:
        raise UserError(f"{len(found):,} recordings need a subtitle file each. Give --out FOLDER.")
    for part in files.as_one_text(transcripts([path for path, _ in found]), kind):
        print(part, end="", flush=True)


@app.command()
def speak(
    model: options.Model,
    text: Annotated[str, typer.Argument(help="What to say, or - to read it from stdin.")],
    language: Annotated[str, typer.Option(help="The text's language.")],
    out: Annotated[Path, typer.Option(help="A .wav, .flac or .ogg file.")],
    speaker: Annotated[str | None, typer.Option(help="One of the model's speakers.")] = None,
    speed: Annotated[float, typer.Option(help="From 0.25 to 4. 2 is twice as fast.")] = 1.0,
    pronounce: Annotated[
        list[str] | None, typer.Option(metavar="WORD=SAID", help="How to say a word. Repeatable.")
    ] = None,
    voice: Annotated[Path | None, typer.Option(help="A few seconds of a voice to copy.")] = None,
    voice_text: Annotated[str | None, typer.Option(help="What that recording says.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Of sampling.")] = None,
    guidance: Annotated[
        float | None, typer.Option(min=0, help="How hard to follow the text.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    device: options.Device = None,
) -> None:
    """Say a text of any length."""
    from speechmill.inference.speak import parse_pronunciations, read_stdin, speak_to_file

    text, said = read_stdin() if text == "-" else text, parse_pronunciations(pronounce or ())
    sampling = {"steps": steps, "guidance": guidance, "speaker": speaker, "speed": speed}
    seconds = speak_to_file(
        model, text, language, out, sampling, seed, voice, voice_text, device, said
    )
    print(f"Wrote {seconds:.1f} s to {out}")


@app.command()
def evaluate(
    model: options.Model,
    source: options.Source,
    out: Annotated[Path, typer.Option(help="The folder for metrics.json and the report.")],
    language: options.Language = None,
    audio_root: options.AudioRoot = None,
    manifest_format: options.Format = None,
    column: options.Columns = None,
    setting: options.CorpusKeys = None,
    recipe: options.Recipe = None,
    beams: options.Beams = 1,
    terms: options.TermsFile = None,
    batch_seconds: options.BatchSeconds = 50,
    max_samples: Annotated[int | None, typer.Option(min=1, help="Spread over SOURCE.")] = None,
    asr: Annotated[str | None, typer.Option(help="For text to speech: the judge.")] = None,
    slices: Annotated[
        list[str] | None, typer.Option("--slice", help="A column to score by, such as gender.")
    ] = None,
    processes: options.Processes = 1,
    equivalences: options.Equivalences = None,
    across_scripts: options.AcrossScripts = False,
    spellings: options.Spellings = None,
) -> None:
    """Score a model on a source's test rows, or on all its rows if it declares none."""
    from speechmill.evaluation.reports.results import format_scores
    from speechmill.inference.evaluate import REPORT, evaluate_source
    from speechmill.params.entry import EvaluateSettings
    from speechmill.params.scoring import scoring_rules

    corpus = options.corpus_settings(source, language, audio_root, manifest_format, column, setting)
    settings = EvaluateSettings(
        beams=beams,
        batch_seconds=batch_seconds,
        max_samples=max_samples,
        asr=asr,
        slices=tuple(slices or ()),
    )
    rules = scoring_rules(equivalences, across_scripts, spellings)
    scores = evaluate_source(
        model, corpus, out, settings, recipe, processes, rules, read_terms(terms)
    )
    print(format_scores(scores, f"{scores['utterances']:,} utterances:"))
    print(f"See {out / REPORT}")


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="A folder such as data/runs/M/RUN/step-500.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
) -> None:
    """Turn any checkpoint into a model that its upstream library loads."""
    from speechmill.training.checkpoint_files import require_whole

    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Name a new folder.")
    require_whole(checkpoint)
    from speechmill.training.export import export_checkpoint

    export_checkpoint(checkpoint, out.absolute(), nearest_root())
    print(f"Exported {out}")


@app.command()
def report() -> None:
    """Write data/report.html again, from the evaluations that are checked out now."""
    from speechmill.evaluation.reports.report import write_project_report
    from speechmill.params.config import load_params

    with chdir(find_root()):
        params = load_params()
        write_project_report(params.models, params.corpus)
        print(REPORT.absolute())
