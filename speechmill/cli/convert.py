"""`speechmill convert`."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from speechmill.base.errors import UserError
from speechmill.cli import options

app = typer.Typer()


@app.command()
def convert(
    model: options.Model,
    to: Annotated[
        Literal["ct2", "onnx", "ct2-int8", "onnx-int8"],
        typer.Option(help="ct2 for whisper; onnx for ctc, parakeet and diffusion."),
    ],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    int8: Annotated[bool, typer.Option("--int8", help="Smaller and faster than float.")] = False,
    short_window: Annotated[
        bool,
        typer.Option("--short-window", help="Speechmill will not pad Whisper's clips to 30 s."),
    ] = False,
    check: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Speech to check on; by default, the demo's."),
    ] = None,
    max_samples: Annotated[int, typer.Option(min=1, help="Spread over SOURCE.")] = 200,
    limit: Annotated[
        float,
        typer.Option(min=0, max=1, help="Float: the share that changed. int8: the rise in CER."),
    ] = 0.01,
    language: options.Language = None,
    audio_root: options.AudioRoot = None,
    manifest_format: options.Format = None,
    column: options.Columns = None,
    setting: options.CorpusKeys = None,
    recipe: options.Recipe = None,
) -> None:
    """Convert a model for faster-whisper, sherpa-onnx or ONNX Runtime, and check it there."""
    from speechmill.conversion.convert import convert_model, describe, require_new_folder
    from speechmill.conversion.forms import require_convertible
    from speechmill.corpus.extra_sets import open_test_rows
    from speechmill.modeling.opening import open_model

    form = f"{to.removesuffix('-int8')}-int8" if int8 else to
    if short_window and not form.startswith("ct2"):
        raise UserError("--short-window is for Whisper, with --to ct2. ONNX models pad no clip.")
    if short_window and check is None:
        raise UserError(
            "--short-window needs --check SOURCE, since what it costs shows only on speech like "
            "yours."
        )
    require_new_folder(out)
    stored = open_model(model, recipe)
    require_convertible(stored.folder, stored.recipe, form)
    with ExitStack() as opened:
        clips = None
        if check is not None:
            read = options.corpus_settings(
                check, language, audio_root, manifest_format, column, setting
            )
            named = read.model_copy(update={"test_sets": {"check": read.sources[0]}})
            scratch = Path(opened.enter_context(TemporaryDirectory(prefix="speechmill-")))
            rows = open_test_rows(named.for_test_set("check"), check, Path(), scratch, max_samples)
            clips = opened.enter_context(rows)
        about = convert_model(stored, form, out, clips, limit, short_window=short_window)
    print(*describe(about), "", f"Wrote {out}. Its README.md shows the stock call.", sep="\n")
