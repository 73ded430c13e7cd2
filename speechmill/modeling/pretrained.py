"""Pretrained models, named by a folder, a file or a hub id (`owner/name[@revision]`)."""

import hashlib
import logging
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, read_json, sha256_file, write_json
from speechmill.base.paths import CACHE, nearest_root
from speechmill.base.record import editing_record
from speechmill.modeling import exports
from speechmill.modeling.model_types import is_parakeet

SMALL_FILES = ("*.json", "*.model", "*.txt", "*.jinja")
_WHOLE_MODELS = (".nemo", ".pt")  # Files that need no folder around them.
_WEIGHTS = ("*.safetensors", *(f"*{suffix}" for suffix in _WHOLE_MODELS))
ALL_FILES = (*SMALL_FILES, *_WEIGHTS)
_LIGHTNING = ".ckpt"  # Never fetched from the hub, where it is mostly an optimiser's state.
# Of these, the first kind that a repository has is all that is needed. Many wav2vec2 models are
# older than safetensors.
_KINDS_OF_WEIGHTS = ("*.nemo", "*.safetensors", "*.pt", "pytorch_model*.bin")
_NEVER_FETCHED = (
    *("optimizer.pt", "*/*.pt", "checkpoint-*/*", "last-checkpoint/*"),  # A trainer's state.
    *("*.fp32[.-]*", "*.fp16[.-]*", "*.bf16[.-]*"),  # The same weights in another precision.
    *("adapter.*.safetensors", "vocabs/*"),  # MMS has these for each of 1,100 languages.
)
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 16


def fingerprint_pretrained(name: str, where: str, *, ask_hub: bool = True) -> str:
    """The hub's commit, or a hash of the files. Fails if the model is out of reach."""
    if not (place := _local(name)):
        return _commit(name, where, ask_hub=ask_hub)
    digest = hashlib.sha256()
    globs = (*ALL_FILES, "*.yaml", "*.bin")
    if place.is_file():
        files = [place]
    else:
        parts = _parts(place)
        files = [file for part in parts or [place] for glob in globs for file in part.glob(glob)]
        if not (parts or _has_weights(place) or (place / "config.json").exists()):
            files += place.glob(f"*{_LIGHTNING}")
    for file in sorted(files):
        size = file.stat().st_size
        digest.update(f"{file.name}:{size}".encode())
        with file.open("rb") as data:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(data.fileno(), _SAMPLE_BYTES, offset))
    large = [file for file in sorted(files) if file.stat().st_size > _SAMPLES * _SAMPLE_BYTES]
    if large and (root := nearest_root()):
        digest.update(_unsampled_edit(root, digest.hexdigest(), large).encode())
    return digest.hexdigest()


def _unsampled_edit(root: Path, sampled: str, files: list[Path]) -> str:
    """Their whole hash, if the project first saw other files with the same samples; else empty.

    Runs are named by the sampled hash, so it must stay as it is for a model that nobody edited.
    """
    from speechmill.corpus.rows import audio_stamp  # Arrow is slow to import.

    stamps = [(str(file.resolve()), audio_stamp(file)) for file in files]
    if not (kept := root / CACHE / "weights" / f"{fingerprint(stamps)}.json").exists():
        write_json(kept, fingerprint([*map(sha256_file, files)]))
    whole = read_json(kept)
    with editing_record(root) as record:
        return "" if record.weights.setdefault(sampled, whole) == whole else whole


def fetch_pretrained(name: str, files: tuple[str, ...] = ALL_FILES, where: str = "model") -> Path:
    """The model's folder or file. A hub model comes at the commit last fingerprinted."""
    if place := _local(name):
        return _joined(place)
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    commit = _commit(name, where, ask_hub=False)
    snapshot = partial(
        snapshot_download,
        name.partition("@")[0],
        revision=commit,
        ignore_patterns=[*_NEVER_FETCHED],
    )

    def download(*patterns: str) -> None:
        try:  # This shows no progress bar, where there is nothing to wait for.
            snapshot(allow_patterns=[*patterns], local_files_only=True)
        except errors.LocalEntryNotFoundError:
            snapshot(allow_patterns=[*patterns])

    with _hub_errors(name, where), _quiet("_snapshot_download"):
        with disable_progress_bars():  # This also caches the list of files, which `download` needs.
            folder = Path(snapshot(allow_patterns=[*{*files} & {*SMALL_FILES}]))
        if files != ALL_FILES:
            download(*files)
        elif (listing := folder / exports.FILE).exists():
            download(*map(escape, read_json(listing)["sizes"]))
        else:
            # NVIDIA's repositories have both layouts, and transformers' needs no NeMo.
            for kind in ("*.safetensors",) * is_parakeet(folder) + _KINDS_OF_WEIGHTS:
                download(kind)
                if any(folder.glob(kind)) or any(folder.glob(f"model/{kind}")):
                    break
    return _joined(folder)


def describe_pretrained(
    name: str, model_type: str, key: str = "pretrained"
) -> tuple[Path, dict[str, Any]]:
    """A folder with the model's small files, and its `config.json`."""
    folder = fetch_pretrained(name, SMALL_FILES, key)
    file = folder / "config.json"
    described = read_json(file) if file.exists() else {}
    if described.get("model_type") != model_type:
        raise UserError(f'{key}: {name} is not a "{model_type}" model, which this recipe needs.')
    return folder, described


def read_pretrained(kind: Any, folder: Path, **options: Any) -> Any:
    """`kind.from_pretrained`, which would otherwise offer to run code that the folder names."""
    try:
        return kind.from_pretrained(folder, **dict(options, trust_remote_code=False))
    except (ValueError, pickle.UnpicklingError) as error:
        if isinstance(error, ValueError) and "trust_remote_code" not in str(error):
            raise
        raise UserError(
            f"{folder} needs code of its own, which Speechmill never runs. Name a model that "
            "transformers itself can load."
        ) from None


def _has_weights(folder: Path) -> bool:
    return any(file for glob in _WEIGHTS for file in folder.glob(glob))


def _parts(place: Path) -> list[Path]:
    """`model/` and `processor/`, where a training script saved the two apart."""
    model, processor = place / "model", place / "processor"
    is_apart = (model / "config.json").is_file() and processor.is_dir()
    return [model, processor] if is_apart and not any(place.glob("*.safetensors")) else []


def _joined(place: Path) -> Path:
    """Recipes read one folder, so the files of two are linked into one, beside the hub's cache."""
    if not (parts := _parts(place.absolute())):
        return place
    from huggingface_hub import cached_assets_path

    files = {file.name: file for part in parts for file in sorted(part.iterdir())}
    files["config.json"] = parts[0] / "config.json"
    key = fingerprint([*map(str, files.values())])
    folder = cached_assets_path("speechmill", key, place.resolve().name)
    for name, file in files.items():
        with suppress(FileExistsError):  # From an earlier stage, or another rank.
            (folder / name).symlink_to(file)
    return folder


def _local(name: str) -> Path | None:
    path = Path(name)
    is_model_file = path.suffix in (*_WHOLE_MODELS, _LIGHTNING) and path.is_file()
    return path if path.is_dir() or is_model_file else None


def _commit(name: str, where: str, *, ask_hub: bool) -> str:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", name) or Path(name).parent.is_dir():
        raise UserError(
            f'{where}: "{name}" is neither a folder nor a hub id like owner/name, nor a .nemo or '
            ".pt file that exists, nor a Lightning .ckpt."
        )
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    repo, _, revision = name.partition("@")
    wanted: Any = {"repo_id": repo, "revision": revision or None}

    def cached() -> str:  # .../snapshots/<commit>
        folder = snapshot_download(**wanted, allow_patterns="config.json", local_files_only=True)
        return Path(folder).name

    with _hub_errors(name, where), _quiet("utils._http"):
        if not ask_hub:
            with suppress(errors.LocalEntryNotFoundError):
                return cached()
        # A NeMo model has no config.json, but every repository has the other.
        for file in ("config.json", ".gitattributes"):
            try:
                return Path(hf_hub_download(**wanted, filename=file)).parent.name
            except errors.LocalEntryNotFoundError:  # The hub is out of reach.
                break
            except errors.EntryNotFoundError:
                continue
        return cached()


@contextmanager
def _quiet(module: str) -> Iterator[None]:
    """The hub's client would warn of each retry, and of each pattern that matches no file."""
    logger = logging.getLogger(f"huggingface_hub.{module}")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _hub_errors(name: str, where: str) -> Iterator[None]:
    from huggingface_hub import errors

    page = f"https://huggingface.co/{name.partition('@')[0]}"
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{where}: {name} is gated. Accept its terms at {page}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise UserError(
            f"{where}: the hub has no model {name} that you may see. Check the name; "
            "if it is private, run `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled):
        raise UserError(
            f"{where}: {name} could not be fetched from the hub, and is not in its cache. Check "
            f"the network and your access to {page}, or download it and name its folder instead."
        ) from None
