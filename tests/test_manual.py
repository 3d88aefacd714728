"""The manual's own examples: all are checked against the product, and most are run."""

import ast
import csv
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from typer.main import get_command

import demur
from demur.bundles import Bundle
from demur.cli import app
from demur.core.settings import Settings
from scripts import reference
from tests.support import review
from tests.support.data import write_colours
from tests.support.exported import write_onnx
from tests.support.manual import PAGES, ROOT, Reader, blocks_in, commands_in, example, spans_in
from tests.support.toy import SURE, UNSURE, toy_bundle

COMMANDS = dict(reference.commands_under(get_command(app), []))
WRITTEN_PAGES = [page for page in PAGES if page != reference.PAGE]
CAT = ROOT / "app/demur/web/static/samples/cat.jpg"


def parse(arguments):
    """Raise if `demur` would refuse these arguments, without running the command."""
    if ">" in arguments:
        arguments = arguments[: arguments.index(">")]
    name = arguments[0] if arguments[0] in COMMANDS else " ".join(arguments[:2])
    COMMANDS[name].make_context(name, arguments[len(name.split()) :])


def flags_of(command):
    return {flag for option in command.params for flag in option.opts + option.secondary_opts}


@pytest.mark.parametrize("page", WRITTEN_PAGES, ids=lambda page: page.name)
def test_every_example_parses(page):
    for script in blocks_in(page, "sh"):
        for program, *arguments in commands_in(script):
            if program == "demur":
                parse(arguments)
            elif program.startswith("scripts/"):
                assert (ROOT / program).is_file()
    for source in blocks_in(page, "python"):
        ast.parse(source)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve --model-shop models", "No such option"),
        ("calibrate model data --rule luck", "luck"),
        ("models hold", "Missing|name"),
        ("models mend cells", "models mend"),
    ],
)
def test_a_wrong_example_is_found(line, cause):
    with pytest.raises(Exception, match=cause):
        parse(line.split())


def test_every_flag_that_a_sentence_names_exists():
    # The last is Docker's.
    known = {"--help", "--version", "--build-arg"}.union(*map(flags_of, COMMANDS.values()))
    unknown = []
    for page in WRITTEN_PAGES:
        for span in spans_in(page):
            names = [name for name in COMMANDS if span.startswith(f"demur {name} ")]
            if names or span.startswith("--"):
                allowed = flags_of(COMMANDS[names[0]]) if names else known
                if not set(re.findall(r"--[a-z][\w-]*", span)) <= allowed:
                    unknown.append((page.name, span))
    assert unknown == []


def test_every_variable_that_is_named_exists():
    known = {f"DEMUR_{name}".upper() for name in Settings.model_fields}
    for name, command in COMMANDS.items():
        known |= {each.envvar or reference.variable_for(name, each.name) for each in command.params}
    # A few are read straight from the environment.
    for file in (*ROOT.glob("app/**/*.py"), *ROOT.glob("training/**/*.py")):
        known.update(re.findall(r'"(DEMUR_\w+)"', file.read_text(encoding="utf-8")))
    manual = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"DEMUR_\w+[A-Z]\b", manual)) - known == set()


def test_every_route_that_is_named_exists(client):
    def without_names(path):
        return re.sub(r"{\w+}", "{}", path)

    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method.upper(), without_names(path)) for path in paths for method in paths[path]]
    spans = (span for page in PAGES for span in spans_in(page))
    named = [re.match(r"(GET|POST|PUT|DELETE) (/v\d[^\s?]*)", span) for span in spans]

    def exists(method, path):
        patterns = (each.replace("{}", "[^/]+") for allowed, each in routes if allowed == method)
        return any(re.fullmatch(pattern, path) for pattern in patterns)

    assert any(named)
    assert [found[0] for found in named if found and not exists(*found.groups())] == []


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMUR_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("DEMUR_WRITE_REPORTS", "false")
    with ExitStack() as stack:
        yield Reader(stack)


def test_the_readme_brings_a_model_and_keeps_a_promise(reader):
    write_onnx(Path("model.onnx"))
    # The model's outputs have no names, so they are the folders in the order of the alphabet.
    write_colours(Path("my-images"), 750, classes=("a red", "b green", "c blue"), blur=10)
    Path("photo.jpg").write_bytes(min(Path("my-images/b green").iterdir()).read_bytes())
    reader.run(example("README.md", "demur import"))
    *_, reply = reader.run(example("README.md", "demur calibrate"))
    assert reply["prediction"]["label"] == "b green"
    assert reply["referral"]["guarantee"]["targets"][0]["max"] == 0.02


def test_the_shipped_model_answers_curl_python_and_the_command_line(reader):
    Path("photos").mkdir()
    for name in ("cat.jpg", "a.png", "b.png", "extra.png", "photos/one.jpg"):
        shutil.copy(CAT, name)
    reader.run("demur serve")

    form, body, batch = reader.run(example("docs/api.md", "curl"))
    replies = [form, body, *(item["result"] for item in batch["results"])]
    assert [reply["prediction"]["label"] for reply in replies] == ["cat"] * 4

    _, through_the_service = reader.run(example("docs/api.md", "demur predict"))
    assert "cat" in through_the_service
    with Path("results.csv").open() as table:
        assert [row["label"] for row in csv.DictReader(table)] == ["cat"] * 2
    source = example("docs/api.md", "demur.load", "python")
    assert reader.run_python(source, demur=demur) == "cat False\n"

    with httpx.Client(base_url=reader.url) as client, ThreadPoolExecutor() as threads:
        Path("cell.jpg").write_bytes(UNSURE)
        reviewing = threads.submit(answer_the_next_case, client, "frog")
        source = example("docs/api.md", "demur.Client", "python").replace("=600", "=30")
        assert reader.run_python(source) == "frog\n"
        reviewing.result()

        for name in ("tile-12", "tile-13"):
            review.send(client, CAT.read_bytes(), reference=name)
    Path("truth.csv").write_text("reference,label\ntile-13,dog\n")
    _, from_the_file = reader.run(example("docs/review.md", "curl"))
    assert from_the_file["recorded"] == 1

    Path("part.png").write_bytes(SURE)
    create, ask, revoke = example("docs/deployment.md", "demur keys revoke").splitlines()
    (key,) = reader.run(create)
    (reply,) = reader.run(ask.replace("$KEY", key.strip()))
    assert "prediction" in reply
    reader.run(revoke)


def answer_the_next_case(client, label):
    case = review.eventually(lambda: review.claim(client))
    review.ok(review.answer(client, case, label))


def test_a_model_that_runs_elsewhere_is_imported_and_asked(reader):
    header, *rows = example("docs/importing.md", "id,label", "csv").splitlines()
    rows += ["0003.jpg,dog,0.1,0.8,0.1", "0004.jpg,dog,0.5,0.4,0.1"]
    many = [f"{copy}-{row}" for copy in range(40) for row in rows]
    Path("scores.csv").write_text("\n".join([header, *many]))
    *_, reply = reader.run(example("docs/importing.md", "scores.csv"))
    assert reply["prediction"]["label"] == "cat"
    for body in example("docs/api.md", '"draws"', "json").splitlines():
        reply = review.ok(httpx.post(f"{reader.url}/v1/assess", json=json.loads(body)))
        assert reply["prediction"]["label"] == "cat"


def test_each_kind_of_promise_is_set(reader):
    classes = ("melanoma", "pneumonia", "normal")
    toy_bundle(Path("my-model"), classes, policies={})
    write_colours(Path("held-out"), 600, classes=classes, blur=10)
    reader.run(example("docs/promises.md", "--max-referred"))
    reader.run(example("docs/promises.md", "--min-sensitivity"))
    bundle = Bundle.open(Path("my-model"))
    assert len(bundle.policies) == 4
    assert bundle.policy(None)[1].certified
    assert bundle.policies["cautious"].always_refer == ("melanoma",)


def test_a_network_is_exported_from_python(reader):
    from torch import nn

    write_colours(Path("parts/train"), 20, classes=("good", "scratched"))
    layers = nn.Conv2d(3, 8, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()
    model = nn.Sequential(*layers, nn.Linear(8, 2))
    reader.run_python(example("docs/importing.md", "demur_training.export", "python"), model=model)
    assert demur.load("models/parts").predict(SURE).prediction.label in ("good", "scratched")
