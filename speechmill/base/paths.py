"""Where a project keeps things, relative to its root. `dvc.yaml` names the same paths."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output
from speechmill.base.progress import note
from speechmill.base.record import require_current

ROOT = Path()  # DVC runs every stage from the project's root.
PARAMS = Path("params.yaml")
INVENTORY = Path("data/inventory")
LABELS = Path("data/source-labels")  # DVC deletes it, and `data/labels` may be the user's own.
CLEANED = Path("data/cleaned")
CORPUS = Path("data/corpus")
REPORT = Path("data/report.html")
RUNS = Path("data/runs")
EXPERIMENTS = Path("data/experiments")
CACHE = Path("data/cache")  # Only saves time: DVC does not track it, and it may be deleted.
_TRUSTED = Path(".dvc/tmp/speechmill-trusted")


@dataclass(frozen=True)
class ModelPaths:
    """The outputs of one entry under `models:`, or of a model that its audit trains.

    That is named `ENTRY.fold-N`, and shares all that comes before its batch plan with the entry.
    """

    name: str

    @property
    def entry(self) -> str:
        return self.name.partition(".")[0]

    def fold(self, number: int) -> "ModelPaths":
        return ModelPaths(f"{self.name}.fold-{number}")

    def with_folds(self) -> list["ModelPaths"]:
        """Itself, and the folds that have runs."""
        return [self, *(ModelPaths(run.name) for run in sorted(RUNS.glob(f"{self.name}.fold-*")))]

    @property
    def pin(self) -> Path:
        return Path("data/pins", self.name)

    @property
    def tokenizer(self) -> Path:
        return Path("data/tokenizers", self.entry)

    @property
    def lengths(self) -> Path:
        return Path("data/lengths", self.entry)

    @property
    def features(self) -> Path:
        return Path("data/features", self.entry)

    @property
    def fit(self) -> Path:
        """The probed batch sizes."""
        return Path("data/probes", f"{self.entry}.json")

    @property
    def audit(self) -> Path:
        return Path("data/audits", self.name)

    @property
    def audit_cache(self) -> Path:
        return CACHE / "audit" / self.name

    @property
    def buckets(self) -> Path:
        if self.name != self.entry:
            return self.audit_cache / "buckets"
        return Path("data/buckets", self.name)

    @property
    def runs(self) -> Path:
        return RUNS / self.name

    @property
    def export(self) -> Path:
        if self.name != self.entry:
            return self.audit_cache / "export"
        return Path("data/models", self.name)

    @property
    def converted(self) -> Path:
        return Path("data/converted", self.name)

    @property
    def curves(self) -> Path:
        return Path("data/curves", self.name)

    @property
    def evaluation(self) -> Path:
        return Path("data/evaluations", self.name)

    @property
    def metrics(self) -> Path:
        return Path("metrics", f"{self.name}.json")

    @property
    def receipt(self) -> Path:
        return Path("data/published", f"{self.name}.json")


def samples_folder(run: Path, step: int) -> Path:
    """Files that a recipe leaves here are sent to MLflow with that step's dev scores."""
    return run / "samples" / f"step-{step}"


def enclosing_root() -> Path | None:
    """The project around the working directory, if there is one."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / PARAMS).is_file() and (folder / "dvc.yaml").is_file():
            return folder
    return None


def nearest_root() -> Path | None:
    """`enclosing_root`, if its recipes may run: a downloaded model can look like a project."""
    root = enclosing_root()
    if root is None or _is_trusted(root):
        return root
    _note_unused_recipes(root)
    return None


@cache
def _note_unused_recipes(root: Path) -> None:
    if any(root.glob("models/*/recipe.py")) and not is_clone(root):
        note(
            f"The recipes in {root / 'models'} are not used, since that project has not run here. "
            "If it is yours, run `speechmill status` in it once."
        )


def trust_project(root: Path) -> None:
    """Called when the user treats the folder as a project. No copy of it inherits the mark."""
    if not _is_trusted(root):
        with suppress(OSError), atomic_output(root / _TRUSTED) as out:  # It may be read-only.
            out.write_bytes(_folder_id(root))


def _is_trusted(root: Path) -> bool:
    return (root / _TRUSTED).is_file() and (root / _TRUSTED).read_bytes() == _folder_id(root)


def _folder_id(folder: Path) -> bytes:
    return str(folder.stat().st_ino).encode()


def find_root(*, any_version: bool = False) -> Path:
    if not (root := enclosing_root()):
        raise UserError(
            f"{Path.cwd()} is not in a Speechmill project. Go to one, or run `speechmill init DIR`."
        )
    if not any_version:
        require_current(root)
        trust_project(root)
    return root


def template() -> Path:
    """The project files that ship with the library: in the wheel, or around it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "template" if (package / "template").is_dir() else package.parent


def is_clone(root: Path) -> bool:
    """Whether the project is a clone of Speechmill, whose `models/` is then the library's."""
    return root.samefile(template())
