import gc
import sys

import pytest

from speechmill.base.startup import large_imports


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_is_left_as_it_was_found_even_by_a_failed_import(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with pytest.raises(ImportError), large_imports():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == was_on
    finally:
        gc.enable()


HIDING = """
from importlib.util import find_spec
from speechmill.base.startup import large_imports

with large_imports(without=["pandas"]):
    print(bool(find_spec("pandas")))
print(bool(find_spec("pandas")))
"""


@pytest.mark.parametrize(("script", "found"), [("clean", "False"), ("mine", "True")])
def test_a_package_is_hidden_only_in_the_block_and_never_from_a_users_stage(
    run, tmp_path, script, found
):
    (tmp_path / "stages").mkdir()
    (tmp_path / f"stages/{script}.py").write_text(HIDING)
    said = run(sys.executable, f"stages/{script}.py", cwd=tmp_path).stdout
    assert said.split() == [found, "True"]


def test_a_quick_end_still_flushes_files_and_removes_temporary_folders(run, tmp_path):
    script = (
        "import tempfile; from speechmill.base.startup import end_quickly; end_quickly(); "
        "folder = tempfile.TemporaryDirectory(dir='.'); file = open('out', 'w'); file.write('a')"
    )
    run(sys.executable, "-c", script, cwd=tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out": "a"}


POOL = """
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

def job():
    import speechmill.base.startup

if __name__ == "__main__":
    ProcessPoolExecutor(1, get_context("spawn")).submit(job).result()
"""


def test_a_pools_worker_starts_under_a_command_of_many_words(run, tmp_path):
    (tmp_path / "command.py").write_text(POOL)
    assert run(sys.executable, "command.py", *"abcdefgh", cwd=tmp_path).returncode == 0


ARROW = """
import sys
from speechmill.corpus.schema import pa

assert "pandas" not in sys.modules
print(pa.Table.from_pandas(pa.table({"a": [1, 2]}).to_pandas())["a"].to_pylist())
"""


def test_arrow_still_converts_to_pandas_and_back_after_pandas_was_hidden(run, tmp_path):
    (tmp_path / "stages").mkdir()
    (tmp_path / "stages/clean.py").write_text(ARROW)
    assert run(sys.executable, "stages/clean.py", cwd=tmp_path).stdout == "[1, 2]\n"


OTHER_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from speechmill.base.startup import large_imports

with large_imports(without=["boto3"]), ThreadPoolExecutor(1) as pool:
    print(bool(find_spec("boto3")), bool(pool.submit(find_spec, "boto3").result()))
"""


def test_another_thread_still_finds_a_hidden_package(run, tmp_path):
    (tmp_path / "stages").mkdir()
    (tmp_path / "stages/train.py").write_text(OTHER_THREAD)
    assert run(sys.executable, "stages/train.py", cwd=tmp_path).stdout == "False True\n"
