"""What several commands take: SOURCE and how to read it, and MODEL and how to run it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from speechmill.base.errors import UserError

if TYPE_CHECKING:
    from speechmill.corpus.settings import CorpusSettings

Source = Annotated[
    str, typer.Argument(help="A manifest, an archive, a folder or a glob, on disk or at s3://.")
]
Language = Annotated[str | None, typer.Option(help="For rows that name none.")]
AudioRoot = Annotated[
    Path | None, typer.Option(help="Where to search for audio that is not at its path.")
]
Format = Annotated[str | None, typer.Option("--format", help="The format, if it is not detected.")]
Columns = Annotated[
    list[str] | None, typer.Option("--column", help="Names a column, as in transcript=prompt.")
]
CorpusKeys = Annotated[
    list[str] | None,
    typer.Option("--set", help="Any key of params.yaml's corpus, as in decode_check=true."),
]

Model = Annotated[str, typer.Argument(help="A model's folder, an entry or a hub id.")]
Recipe = Annotated[str | None, typer.Option(help="Needed only if MODEL does not say.")]
Beams = Annotated[
    int, typer.Option(min=1, help="Of the search; 1 is greedy, unless there are terms.")
]
TermsFile = Annotated[
    Path | None, typer.Option("--terms", help="A file of names and terms to favour, one to a line.")
]
BatchSeconds = Annotated[int, typer.Option(min=1, help="Audio in one batch.")]
Processes = Annotated[int, typer.Option(min=1, help="Ranks, such as one for each GPU.")]
Track = Annotated[
    str | None, typer.Option(help="A video's audio track: its number from 0, or its language.")
]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.")]
Equivalences = Annotated[
    Path | None, typer.Option(help="A YAML file of spellings to accept, as `- [Acme, Ackmee]`.")
]
Spellings = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="References that list accepted spellings.")
]
AcrossScripts = Annotated[
    bool, typer.Option("--across-scripts", help="A Latin word equals its Indic spelling.")
]


def corpus_settings(
    source: str,
    language: str | None = None,
    audio_root: Path | None = None,
    manifest_format: str | None = None,
    column: list[str] | None = None,
    setting: list[str] | None = None,
) -> "CorpusSettings":
    """A corpus of one source. Its paths are absolute, so rows find their audio from any folder."""
    import yaml

    from speechmill.base.s3.paths import restored
    from speechmill.base.settings import parse_settings
    from speechmill.corpus.settings import CorpusSettings

    try:
        values: dict[str, Any] = {k: yaml.safe_load(v) for k, v in _pairs(setting, "--set").items()}
    except (yaml.YAMLError, RecursionError):
        raise UserError("--set: a value is not valid YAML. Put text in quotes.") from None
    entry = {
        "path": source if "://" in source else str(Path(source).expanduser().absolute()),
        "audio_root": audio_root and str(restored(audio_root.expanduser()).absolute()),
        "format": manifest_format,
        "columns": _pairs(column, "--column"),
    }
    settings = parse_settings(CorpusSettings, values | {"sources": [entry]}, file="Options")
    if language is None:
        return settings
    entry["language"] = settings.language_table().require(language, "--language").code
    return CorpusSettings.model_validate(values | {"sources": [entry]})


def _pairs(words: list[str] | None, option: str) -> dict[str, str]:
    for word in words or ():
        if "=" not in word:
            raise UserError(f'{option}: expected KEY=VALUE, not "{word}".')
    return dict(word.split("=", 1) for word in words or ())
