"""Only a task's own folder, and the registration, may know which task it is."""

import ast
from pathlib import Path

import pytest

import demur.cli
import demur_training
from demur_training.tasks import TASKS

ROOT = Path(demur_training.__file__).parent
COMMANDS = ("train", "importing", "calibrate", "evaluate", "tune", "learning")
# Whether a preprocessing is `tiled` is about pixels, and may be asked. A source's may not.
STAND_INS = ("answers_a_class", "task.labels", "task.tiled", "source.tiled")


def shared_files():
    own = [ROOT / "tasks" / name for name in TASKS]
    files = [file for file in ROOT.rglob("*.py") if not any(map(file.is_relative_to, own))]
    commands = [Path(demur.cli.__file__).with_name(f"{name}.py") for name in COMMANDS]
    return [file for file in files + commands if file != ROOT / "tasks" / "__init__.py"]


def giveaways(code):
    """The expressions that ask which task it is."""
    found = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Compare | ast.Subscript | ast.MatchValue):
            words = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
            is_giveaway = any(word in TASKS for word in words)
        elif isinstance(node, ast.Dict):
            is_giveaway = sum(getattr(key, "value", None) in TASKS for key in node.keys) > 1
        elif isinstance(node, ast.ImportFrom):
            package, _, folder = (node.module or "").partition(".tasks.")
            is_giveaway = package == "demur_training" and folder.split(".")[0] in TASKS
        elif isinstance(node, ast.Attribute):
            is_giveaway = ast.unparse(node).endswith(STAND_INS)
        else:
            continue
        if is_giveaway:
            found.append(ast.unparse(node))
    return found


def test_nothing_outside_the_folders_asks_which_task_it_has():
    files = shared_files()
    found = {str(file): giveaways(file.read_text(encoding="utf-8")) for file in files}
    assert len(files) > 50
    assert {file: places for file, places in found.items() if places} == {}


@pytest.mark.parametrize(
    "code",
    [
        "manifest.task == 'regression'",
        "task in ('regression', 'segmentation')",
        "TASKS['classification']",
        "{'regression': 1, 'segmentation': 2}",
        "from demur_training.tasks.regression.source import RegressionSource",
        "predictor.task.labels",
        "dataset.source.tiled",
    ],
)
def test_each_way_of_asking_is_noticed(code):
    assert giveaways(code)
