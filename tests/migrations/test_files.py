"""`speechmill upgrade`, on the files of projects that earlier releases started."""

import shutil
from contextlib import chdir

import pytest
import yaml

from speechmill.base.errors import UserError
from speechmill.base.paths import template
from speechmill.base.record import is_current
from speechmill.migrations.imports import rewrite_imports
from speechmill.migrations.upgrade import upgrade_project
from speechmill.params.config import load_params
from speechmill.project.init import PROJECT_FILES
from speechmill.project.inputs import MODEL_STAGES, settings_of
from speechmill.training.launch.runs import sole_run

pytestmark = pytest.mark.slow
OWN_STAGE = "  mine:\n    cmd: python stages/mine.py  # Mine.\n"


def upgrade(project):
    with chdir(project.root):
        return "\n".join(upgrade_project())


def contents(root):
    files = (f for f in root.rglob("*") if f.is_file() and f.relative_to(root).parts[0] != ".git")
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in files}


@pytest.mark.parametrize("release", ["first_release", "latest_release"])
def test_an_unedited_project_becomes_what_init_writes_today(release, request, tmp_path):
    project = request.getfixturevalue(release).init(tmp_path / "project")
    root, params = project.root, (project.root / "params.yaml").read_bytes()
    script = root / "stages/train.py"
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))  # As git may check it out.
    assert "Updated stages/train.py" in upgrade(project)
    assert {file.name for file in root.iterdir()} == {".git"} | {
        name.partition("/")[0] for name in PROJECT_FILES
    }
    for name, text in contents(root).items():
        if name.startswith(("stages/", "pipeline/", "dvc.yaml")):
            assert text == (template() / name).read_bytes()
    assert (root / "params.yaml").read_bytes() == params
    assert is_current(root) and upgrade(project) == "The project is up to date."


@pytest.mark.parametrize("words", ["python stages/inventory.py", "speechmill status"])
def test_an_older_project_is_told_in_one_line_to_upgrade(old_project, words):
    before = contents(old_project.root)
    (line,) = old_project.command(*words.split(), fails=True).splitlines()
    assert "Run `speechmill upgrade`" in line and contents(old_project.root) == before


def test_results_that_an_older_release_locked_need_an_upgrade_too(new_project):
    lock = new_project.root / "dvc.lock"
    lock.write_text("stages:\n  inventory:\n    cmd: python stages/inventory.py\n")
    assert not is_current(new_project.root)


def test_a_project_of_a_newer_release_is_refused(new_project):
    (new_project.root / "speechmill.lock").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade Speechmill"):
        is_current(new_project.root)


def test_an_edited_graph_keeps_its_stages_and_gains_the_librarys(old_project):
    old_project.add_code("dvc.yaml", OWN_STAGE).add_code(".gitignore", "/mine/")
    old_project.add_code("stages/mine.py", "from speechmill.paths import ROOT")
    upgrade(old_project)
    root = old_project.root
    graph, ours = (yaml.safe_load((top / "dvc.yaml").read_text()) for top in (root, template()))
    assert graph["stages"].pop("mine") and "# Mine." in (root / "dvc.yaml").read_text()
    assert graph["vars"] == ours["vars"] and graph["stages"].keys() == ours["stages"].keys()
    for name, stage in ours["stages"].items():
        found, expected = (each.get("do", each) for each in (graph["stages"][name], stage))
        assert sorted(found.pop("deps", [])) == sorted(expected.pop("deps", [])), name
        assert found == expected, name
    assert "from speechmill.base.paths import ROOT" in (root / "stages/mine.py").read_text()
    assert "/mine/" in (root / ".gitignore").read_text()


@pytest.mark.parametrize(
    ("file", "code", "message"),
    [
        ("stages/convert.py", "print('Mine.')", "stage named convert.*Rename stages/convert.py"),
        ("dvc.yaml", OWN_STAGE.replace("mine", "audit"), "Rename the stage audit of dvc.yaml"),
        ("stages/clean.py", "from speechmill.code import hash_code", "speechmill.code.hash_code"),
        ("models/qwen/a.py", "def broken(:", r"models/qwen/a.py, line \d+"),
    ],
)
def test_nothing_changes_if_the_users_own_code_would_be_lost(old_project, file, code, message):
    before = contents(old_project.add_code(file, code).root)
    with pytest.raises(UserError, match=message):
        upgrade(old_project)
    assert contents(old_project.root) == before


@pytest.mark.parametrize("file", ["model.py", "mine.py"])
def test_a_recipe_with_the_users_code_stays_whole(old_project, file):
    root = old_project.add_code(f"models/cohere/{file}", "# Mine.").root
    shutil.rmtree(root / ".git")
    before = contents(root / "models/cohere")
    assert "You edited models/cohere" in upgrade(old_project)
    assert [folder.name for folder in (root / "models").iterdir()] == ["cohere"]
    for name, text in before.items():
        expected = rewrite_imports(text) if name.endswith(".py") else text
        assert (root / "models/cohere" / name).read_bytes() == expected


def test_a_users_presets_weights_and_notes_stay_where_the_librarys_files_go(old_project):
    old_project.add_code("models/cohere/tiny.yaml", "  seed: 7")
    for name in ("models/qwen/mine.safetensors", "docs/mine.md", "docs/audio.md"):
        old_project.add_code(name, "Mine.")
    upgrade(old_project)
    left = [name for name in contents(old_project.root) if name.startswith(("models/", "docs/"))]
    assert sorted(left) == [
        "docs/audio.md",
        "docs/mine.md",
        "models/cohere/tiny.yaml",
        "models/qwen/mine.safetensors",
    ]
    assert load_params(old_project.root).models["cohere"].train.seed == 7


def test_every_entry_that_has_trained_keeps_its_settings(first_release, old_project):
    """Or runs would start over. A new key needs `base.settings.added`."""
    entries = {
        f"{file.parent.name}-{file.stem}": {"recipe": file.parent.name, "preset": file.stem}
        for file in old_project.root.glob("models/*/*.yaml")
    }
    for name, entry in entries.items():
        if entry["recipe"] in ("diffusion", "omnivoice"):
            entry["evaluate"] = {"asr": "openai/whisper-tiny"}
        old_project.set(f"models.{name}", entry)
    old_project.set("models.cohere.batch", "auto").set("models.cohere.train.warm_start", True)
    for name in ("cohere", *entries):
        (old_project.root / "data/runs" / name).mkdir(parents=True)
    deciding = MODEL_STAGES[: MODEL_STAGES.index("train") + 1]
    stages = [(stage, name) for name in ("cohere", *entries) for stage in deciding]
    code = (
        "import json; from speechmill.config import *; from speechmill.stage import settings_of\n"
    )
    code += f"p = load_params(); print(json.dumps([settings_of(p, *s) for s in {stages}]))"
    expected = first_release.ask(code, old_project.root)
    upgrade(old_project)
    params = load_params(old_project.root)
    assert [settings_of(params, *stage) for stage in stages] == expected


def test_nothing_changes_while_a_model_trains(project):
    job = project.job()
    (project.root / "speechmill.lock").unlink()
    with chdir(project.root), sole_run(job), pytest.raises(UserError, match="being trained"):
        upgrade(project)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "from speechmill.errors import UserError as E  # Mine.\r\n",
            "from speechmill.base.errors import UserError as E  # Mine.\r\n",
        ),
        (
            "def f():\n    from speechmill.stage import (\n        run_stage,\n        shape_of)\n",
            "def f():\n    from speechmill.project.stage import run_stage\n"
            "    from speechmill.params.entry import shape_of\n",
        ),
        ("from speechmill import labels\n", "from speechmill.modeling import losses as labels\n"),
        (
            "import speechmill.paths\nprint('é', speechmill.paths.ROOT)\n",
            "import speechmill.base.paths\nprint('é', speechmill.base.paths.ROOT)\n",
        ),
        (
            "from speechmill import dag\ndag.take_turn()",
            "from speechmill import dag\ndag.lock_project()",
        ),
        ("import files\nfrom .paths import x\n", "import files\nfrom .paths import x\n"),
    ],
)
def test_only_the_librarys_old_paths_are_rewritten(old, new):
    assert rewrite_imports(old.encode()).decode() == new
    assert rewrite_imports(new.encode()).decode() == new
