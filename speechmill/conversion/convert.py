"""`speechmill convert`, and what the stage of that name does for each form."""

import os
import runpy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output
from speechmill.base.progress import note
from speechmill.conversion import check
from speechmill.conversion.forms import is_int8, require_convertible
from speechmill.conversion.stock.calls import converted_call
from speechmill.corpus.store import Utterance
from speechmill.corpus.trained import copy_record
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.opening import StoredModel
from speechmill.modeling.recogniser import Recogniser
from speechmill.runtimes.converted import Converted
from speechmill.text import terms

SCRIPT = "transcribe.py"


def convert_model(
    stored: StoredModel,
    form: str,
    out: Path,
    utterances: Sequence[Utterance] | None,
    limit: float,
    limit_key: str = "--limit",
    *,
    short_window: bool = False,
) -> Converted:
    """Writes `out` only if the check passes. Without `utterances` it uses the library's own."""
    folder = stored.folder
    require_convertible(folder, stored.recipe, form)
    if stored.speaks:
        return _convert_voice(stored, out, utterances, limit, limit_key)
    info, model = stored.info or ExportInfo(stored.recipe, "", "", 0, []), stored.network()
    takes = Recogniser(model).languages or ["en"]
    known = info.languages or (["en"] if "en" in takes else takes)
    demo = check.demo_utterances(known)
    with demo if utterances is None else nullcontext(utterances) as chosen:
        clips = check.Clips.read(chosen, Recogniser(model))
    before = check.decode_clips(model, clips, "Decoding with the export")
    note(f"Converting {folder} to {form}.")
    with atomic_output(out, folder=True) as aside:
        with _explaining(folder, form):
            with TemporaryDirectory(prefix=".convert-", dir=out.parent) as scratch:
                about = _convert(stored, form, aside, Path(scratch), model)
            del model
            script = converted_call(about)
            (aside / SCRIPT).write_text(script, encoding="utf-8")
            call = runpy.run_path(str(aside / SCRIPT))["transcribe"]
            stock = check.StockCall(call, about.sample_rate, about.window_s)
            after = check.decode_clips(stock, clips, f"Decoding in {about.runtime}")
        found = check.compare_decodings(clips, before, after, form)
        found |= {"bytes": [_size(folder), _size(aside)], "limit": limit}
        found["synthetic"] = utterances is None
        if problem := check.failure(found, form, limit):
            other = "Convert it to float instead, or raise" if is_int8(form) else "To accept, raise"
            raise UserError(
                f"{folder} as {form} fails its check in {about.runtime}, on {found['clips']:,} "
                f"clips: {problem}. Nothing was written. {other} {limit_key}."
            )
        if short_window:
            about = replace(about, settings=about.settings | {"short_window": True})
            about.save(aside)
            found[check.SHORT_WINDOW] = _check_short_window(folder, aside, clips, before, limit)
        copy_record(folder, aside)
        terms.write_terms(terms.own_terms(folder), aside)
        about = replace(about, check=found)
        about.save(aside)
        card = _card(about, "speech recognition", f"{SCRIPT} clip.wav {known[0]}", script)
        if (aside / terms.FILE).exists():
            card += (
                f"\nOnly Speechmill favours the terms in `{terms.FILE}`. That script does not.\n"
            )
        (aside / "README.md").write_text(card, encoding="utf-8")
        info.save(aside)
    return about


def _convert_voice(
    stored: StoredModel,
    out: Path,
    utterances: Sequence[Utterance] | None,
    limit: float,
    limit_key: str,
) -> Converted:
    from speechmill.conversion import voice

    folder, model = stored.folder, stored.network("cpu")
    note(f"Converting {folder} to onnx.")
    with atomic_output(out, folder=True) as aside:
        with _explaining(folder, "onnx"):
            with TemporaryDirectory(prefix=".convert-", dir=out.parent) as scratch:
                about = voice.write_voice(model, folder, aside, Path(scratch))
            script, languages = converted_call(about), [*(about.languages or ())]
            (aside / voice.SCRIPT).write_text(script, encoding="utf-8")
            found = voice.check_voice(model, aside / voice.SCRIPT, languages, utterances)
        if not found["changed"] <= limit:  # Also where it is NaN.
            raise UserError(
                f"{folder} as onnx fails its check in {about.runtime}, on {found['clips']:,} "
                f"texts: the spectrogram changed by {found['changed']:.1%}, and the limit is "
                f"{limit:.1%}. Nothing was written. To accept, raise {limit_key}."
            )
        copy_record(folder, aside)
        found |= {"bytes": [_size(folder), _size(aside)], "limit": limit}
        about = replace(about, check=found)
        about.save(aside)
        call = f'{voice.SCRIPT} said.wav "A sentence." {languages[0]}'
        card = _card(about, "text-to-speech", call, script)
        (aside / "README.md").write_text(card, encoding="utf-8")
        (stored.info or ExportInfo(stored.recipe, "", "", 0, languages)).save(aside)
    return about


def _check_short_window(
    export: Path, converted: Path, clips: check.Clips, before: check.Decoded, limit: float
) -> dict[str, Any]:
    """In Speechmill, since faster-whisper has no such setting."""
    model = StoredModel(converted, "whisper").network()
    after = check.decode_clips(model, clips, "Decoding with a short window")
    found = check.compare_decodings(clips, before, after, check.SHORT_WINDOW)
    if problem := check.failure(found, check.SHORT_WINDOW, limit):
        raise UserError(
            f"{export} fails its check with a short window, on {found['clips']:,} clips: "
            f"{problem}. Nothing was written. Leave out --short-window, or train with "
            "model.window set to batch."
        )
    return found


def require_new_folder(out: Path) -> None:
    if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is in the way. Give --out a new or empty folder.")
    if out.exists() and out.samefile(Path.cwd()):
        raise UserError("--out is the working folder, which would be replaced. Name a new one.")


def describe(about: Converted) -> list[str]:
    if about.kind == "voice":
        from speechmill.conversion.voice import describe_voice

        return describe_voice(about)
    lines = check.describe_check(about.check, about.form, about.runtime)
    names = about.languages or {}
    if borrowed := [code for code, name in names.items() if name not in names]:
        pairs = ", ".join(f'"{names[code]}" for {code}' for code in borrowed)
        lines += ["", f"faster-whisper lacks some of its languages, so ask it for {pairs}."]
    if about.settings.get("sherpa_onnx") and about.settings["search"]:
        lines += ["", "sherpa-onnx loads it too, but decodes without the language model."]
    return lines


def _convert(stored: StoredModel, form: str, out: Path, scratch: Path, model: Any) -> Converted:
    if stored.recipe == "whisper":
        from speechmill.conversion.whisper import convert_whisper

        return convert_whisper(stored.folder, form, out, scratch, stored.trained_languages)
    if stored.recipe == "ctc":
        from speechmill.conversion.ctc import convert_ctc

        return convert_ctc(stored.folder, form, out, scratch, stored.code, model)
    if stored.is_stock_parakeet:
        from speechmill.conversion.stock_parakeet import convert_stock_parakeet

        return convert_stock_parakeet(stored.folder, form, out, stored.trained_languages)
    from speechmill.conversion.parakeet import convert_parakeet

    return convert_parakeet(stored.folder, form, out, scratch, stored.code)


@contextmanager
def _explaining(folder: Path, form: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, MemoryError):
        raise
    except Exception as error:  # An exporter or a runtime met a model that it did not expect.
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise UserError(
            f"{folder} cannot be converted to {form}: {type(error).__name__}: {cause}"
        ) from error


def _size(place: Path) -> int:
    """Without its subfolders, which in a release hold its other forms."""
    files = place.iterdir() if place.is_dir() else [place]
    return sum(file.stat().st_size for file in files if file.is_file())


def _card(about: Converted, task: str, call: str, script: str) -> str:
    lines = [
        f"# A {task} model for {about.runtime}",
        "",
        *describe(about),
        "",
        f"`python {call}` runs it with no Speechmill code. That file is:",
        "",
        f"```python\n{script}```\n",
    ]
    return "\n".join(lines)
