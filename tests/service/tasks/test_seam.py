"""A task is one folder and one registration, and nothing else knows which task it has."""

import ast
import re
from pathlib import Path
from typing import get_args

import pytest
from sqlalchemy import Column, MetaData, Table, create_engine, insert, select

import demur
from demur.storage.schema import StoredTruth
from demur.tasks import TASKS, TRUTH_FIELDS, TaskName

SOURCE = Path(demur.__file__).parent
NAMES = "|".join(TASKS)
OWN_PLACES = ("tasks/__init__.py", "storage/migrations/", *(f"tasks/{name}/" for name in TASKS))
# Each way of asking, with the places where it is something else.
ASKING = {
    rf"""["']({NAMES})["']""": (),
    rf"\btasks[./]({NAMES})\b": (),
    # Whether pictures are cut into tiles is a fact about the input, which these describe.
    r"\.tiled\b": ("images/preprocessing.py", "runtime/inputs.py"),
    r"answers_a_class": (),
    r"(truth_field|task|task\.name) (===?|!==?|in) [\"'(]": (),
    r"isinstance\([^)]*Assessment": (),
    r'data-task="(?!{{ task }})': (),
}


def code_of(path):
    """Python comes without its comments, and without the examples of the OpenAPI document."""
    if path.suffix != ".py":
        return path.read_text()
    return re.sub(r"examples=\[.*?\]", "", ast.unparse(ast.parse(path.read_text())))


def questions_in(place, code):
    return [
        f"{place}: {found[0]}"
        for pattern, allowed in ASKING.items()
        if not place.startswith(allowed)
        for found in re.finditer(pattern, code)
    ]


def test_nothing_outside_the_tasks_asks_which_task_it_has():
    questions = []
    for path in SOURCE.rglob("*"):
        place = path.relative_to(SOURCE).as_posix()
        if path.suffix in (".py", ".html", ".js", ".css") and not place.startswith(OWN_PLACES):
            questions += questions_in(place, code_of(path))
    assert questions == []


@pytest.mark.parametrize(
    "code",
    [
        "if name == 'regression':",
        "from demur.tasks.segmentation import dice",
        "1 if form.tiled else 8",
        "task.truth_field == 'mask'",
        "isinstance(reply, SegmentationAssessment)",
        '<p data-task="classification regression">',
    ],
)
def test_each_way_of_asking_is_noticed(code):
    assert questions_in("review/cases.py", code)


@pytest.mark.parametrize("name", TASKS)
def test_a_task_is_whole(name):
    assert name in get_args(TaskName)
    assert TASKS[name].truth_field in TRUTH_FIELDS
    for file in ("card.html", "editor.html", "static/editor.js", "static/style.css"):
        assert (SOURCE / "tasks" / name / file).is_file()


def test_one_column_holds_any_truth_and_finds_a_set_in_any_order():
    table = Table("truths", MetaData(), Column("truth", StoredTruth))
    truths = ["cat", "1.5", 1.5, ("crack", "dent"), (), None]
    engine = create_engine("sqlite://")
    with engine.begin() as connection:
        table.create(connection)
        connection.execute(insert(table), [{"truth": truth} for truth in truths])
        assert connection.scalars(select(table)).all() == truths
        same_set = select(table).where(table.c.truth == ("dent", "crack"))
        assert connection.scalars(same_set).all() == [("crack", "dent")]
    engine.dispose()
