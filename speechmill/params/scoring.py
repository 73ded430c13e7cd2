"""The scoring rules of a command: those of the project that it runs in, and its options."""

from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.base.paths import PARAMS, nearest_root
from speechmill.base.settings import parse_settings
from speechmill.params.yaml_files import read_yaml
from speechmill.text.writing.rules import Rules


def is_asked_for(spellings: str | None) -> bool:
    """Whether an option named the column. Other audio than the project's need not have its own."""
    return spellings != scoring_rules().spellings


def scoring_rules(
    equivalences: Path | None = None, across_scripts: bool = False, spellings: str | None = None
) -> Rules:
    """`equivalences` is a YAML file like `scoring.equivalences`, and adds to those."""
    root = nearest_root()
    values = read_yaml(root / PARAMS) if root else None
    section = values.get("scoring") if isinstance(values, dict) else None
    own = parse_settings(Rules, section, key="scoring")
    groups = own.equivalences
    if equivalences:
        if not equivalences.is_file():
            raise UserError(f"--equivalences: {equivalences} is not a file.")
        listed = {"equivalences": read_yaml(equivalences) or ()}
        groups += parse_settings(Rules, listed, file=str(equivalences)).equivalences
    return Rules(
        equivalences=groups,
        across_scripts=across_scripts or own.across_scripts,
        spellings=spellings or own.spellings,
    )
