"""A stage imports only what it uses."""

import re
import sys

import pytest

pytestmark = pytest.mark.slow

NEVER = {"dvc", "mlflow", "pandas", "torch", "transformers"}
IDLE = {*NEVER, "numpy", "polars", "pyarrow"}  # For a stage that this project gives nothing to do.


@pytest.mark.parametrize(
    ("stage", "unused"),
    [
        *((stage, NEVER) for stage in ("inventory", "clean", "index")),
        *((f"{stage} cohere", NEVER) for stage in ("tokenizer", "lengths", "bucket")),
        ("label", IDLE),
        *((f"{stage} cohere", IDLE) for stage in ("pin", "features", "probe", "convert")),
    ],
)
def test_a_stage_that_runs_no_model_imports_no_large_library_in_vain(project, stage, unused):
    script, *names = stage.split()
    said = project.command(sys.executable, "-X", "importtime", f"stages/{script}.py", *names)
    imported = {*re.findall(r"\| +(\w+)\.", said)}
    assert "speechmill" in imported and not imported & unused
