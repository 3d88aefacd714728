"""Against Label Studio's own validator, and the converter that writes its exports."""

import base64
import io
import json

import pytest
from PIL import Image

from tests.support.review import answer, ok, send_many
from tests.support.toy import picture, toy_bundle

pytest.importorskip("label_studio_sdk", reason="see tests/support/label-studio.txt")
pytestmark = pytest.mark.filterwarnings("ignore")

CLASSES = ("red", 'a "b" & <c>', "blå, grön")
GREY = picture((128, 126, 127), "TIFF")


@pytest.fixture
def project(store, make_client):
    toy_bundle(store / "m", CLASSES)
    client = make_client(default_model="m")
    ok(answer(client, send_many(client, [GREY] * 7)[0], "red"))
    config = client.get("/v1/models/m/label-studio/config.xml").text
    return client, config, ok(client.get("/v1/models/m/label-studio/tasks.json"))


def test_label_studio_takes_the_interface_the_tasks_and_their_predictions(project):
    from label_studio_sdk.label_interface import LabelInterface

    client, config, tasks = project
    interface = LabelInterface(config)
    interface.validate()
    assert interface.get_control("label").labels == [*CLASSES, "(none of these)", "(unusable)"]
    assert len(tasks) == 6
    for task in tasks:
        assert interface.validate_task({"data": task["data"]})
        (prediction,) = task["predictions"]
        assert interface.validate_prediction(prediction, return_errors=True) == []
        said = ok(client.get(f"/v1/cases/{task['data']['case']}"))["assessment"]["prediction"]
        assert prediction["result"][0]["value"]["choices"] == [said["label"]]
        assert prediction["score"] == said["probability"]
    with Image.open(io.BytesIO(base64.b64decode(tasks[0]["data"]["image"].split(",")[1]))) as shown:
        assert (shown.format, shown.getpixel((0, 0))) == ("PNG", (128, 126, 127))
    blind = ok(client.get("/v1/models/m/label-studio/tasks.json?predictions=false&limit=2"))
    assert [task["predictions"] for task in blind] == [[], []]


@pytest.mark.parametrize("form", ["JSON", "JSON_MIN", "CSV"])
def test_its_exports_come_back_as_verdicts(project, form, tmp_path):
    from label_studio_sdk.converter import Converter
    from label_studio_sdk.label_interface import LabelInterface
    from label_studio_sdk.label_interface.objects import AnnotationValue

    client, config, tasks = project
    control = LabelInterface(config).get_control("label")

    def annotation(name, **more):
        value = AnnotationValue(result=[control.label(name)], completed_by=1, **more)
        return value.model_dump() | {"id": 1, "created_at": "2027-01-01", "updated_at": ""}

    annotations = [
        [annotation(CLASSES[1])],
        [annotation(CLASSES[2]), annotation(CLASSES[2])],
        [annotation("(none of these)")],
        [annotation("red"), annotation(CLASSES[1])],
        [annotation("red", was_cancelled=True)],
        [],
    ]
    done = [
        task | {"id": number, "annotations": annotations[number]}
        for number, task in enumerate(tasks)
    ]
    (tmp_path / "project.json").write_text(json.dumps(done))
    Converter(config, None).convert(
        str(tmp_path / "project.json"), str(tmp_path / "out"), form, False
    )
    (export,) = (tmp_path / "out").iterdir()

    result = ok(client.post("/v1/labels/file?reviewer=studio", content=export.read_bytes()))
    assert (result["recorded"], len(result["refused"])) == (3, 2)
    found = [ok(client.get(f"/v1/cases/{task['data']['case']}"))["verdict"] for task in tasks]
    assert [each and (each["label"] or each["outcome"]) for each in found] == [
        *(*CLASSES[1:], "none_of_these"),
        *[None] * 3,
    ]
    assert found[0]["opinion_seen"]
