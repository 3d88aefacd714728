"""A model of transformers gives its own answers in a bundle, or is refused in one line."""

import hashlib
import json
import pickle
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import demur
from demur.models.loading import with_noise_rate
from tests.support import data
from tests.support.hub_models import probabilities, refusal, write_photographs

NAMES = {0: "crane", 1: "tench, Tinca tinca", 2: "crane"}
RESNET = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
COMMIT = "a1" * 20


def save(folder, model, processor):
    # New heads are so small that every class would get the same probability.
    torch.nn.init.normal_(list(model.parameters())[-2], std=1)
    model.eval().save_pretrained(folder, max_shard_size="5KB")
    processor.save_pretrained(folder)
    return model, processor


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("hub") / "resnet"
    config = transformers.ResNetConfig(**RESNET, id2label=NAMES)
    model = transformers.ResNetForImageClassification(config)
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    return folder, *save(folder, model, processor)


@pytest.fixture
def folder(resnet, tmp_path):
    return shutil.copytree(resnet[0], tmp_path / "model")


@pytest.fixture
def hub(resnet, tmp_path, monkeypatch):
    """A stand-in for Hugging Face with the one model `tiny/resnet`. Yields the paths asked for."""
    files = {file.name: file.read_bytes() for file in resnet[0].iterdir()}
    files |= {"pytorch_model.bin": b"a pickle", "modeling.py": b"code"}
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := self.path.partition("?")[0])
            if "/tree/" in path:
                entries = [{"path": name, "size": len(body)} for name, body in files.items()]
                listing = [{"type": "file", "oid": entry["path"], **entry} for entry in entries]
            else:
                siblings = [{"rfilename": name} for name in files]
                listing = {"id": "tiny/resnet", "sha": COMMIT, "siblings": siblings}
            name = path.rpartition("/")[2]
            body = files.get(name) or json.dumps(listing).encode()
            self.send_response(200 if "/tiny/resnet" in path else 404)
            tag = hashlib.sha1(body).hexdigest()
            headers = {"Content-Length": len(body), "ETag": tag, "X-Repo-Commit": COMMIT}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        use_hub_at(server.server_port, tmp_path, monkeypatch)
        yield asked
        server.shutdown()


def use_hub_at(port, tmp_path, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    files = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def served_and_own(bundle, model, processor, tmp_path):
    files = write_photographs(tmp_path)
    with torch.no_grad():
        own = model(**processor([Image.open(file) for file in files], return_tensors="pt")).logits
    return probabilities(bundle, files), own


def test_a_model_from_the_hub_keeps_its_answers_and_names(resnet, hub, tmp_path, capfd):
    assert data.demur("import", "hf:tiny/resnet", "--out", tmp_path / "out") is None
    assert "%|" not in capfd.readouterr().err
    bundle = demur.load(tmp_path / "out")
    assert bundle.classes == ("crane (0)", "tench, Tinca tinca", "crane (2)")
    served, own = served_and_own(bundle, *resnet[1:], tmp_path)
    assert np.abs(served - own.softmax(1).numpy()).max() < 1e-5 < 0.01 < served.std(0).max()
    assert f"hf:tiny/resnet (commit {COMMIT[:10]})" in (tmp_path / "out/MODEL_CARD.md").read_text()
    assert not [path for path in hub if path.endswith((".bin", ".py"))]


def test_a_transformer_with_one_output_that_takes_blue_first(tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **{"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 1},
        **{"intermediate_size": 8, "image_size": 16, "patch_size": 8, "hidden_dropout_prob": 0.5},
    )
    processor = transformers.MobileViTImageProcessorPil(size=19, crop_size=16)
    model, _ = save(tmp_path / "vit", transformers.ViTForImageClassification(config), processor)
    flags = ("--draws", "dropout", "--classes", "sound,cracked", "--intensity-range", 0, 4095)
    assert data.demur("import", tmp_path / "vit", "--out", tmp_path / "out", *flags) is None
    bundle = demur.load(tmp_path / "out")
    assert (bundle.classes, bundle.bundle.manifest.method) == (("sound", "cracked"), "dropout")
    assert bundle.bundle.manifest.preprocessing.intensity_range == (0, 4095)
    served, own = served_and_own(with_noise_rate(bundle, 0), model, processor, tmp_path)
    assert np.abs(served[:, 1:] - own.sigmoid().numpy()).max() < 1e-5 < 0.01 < served.std(0).max()
    assert str(tmp_path) not in (tmp_path / "out/MODEL_CARD.md").read_text()


def test_a_graph_that_differs_from_torch_is_refused(folder, monkeypatch):
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        other (float[N, 3, 32, 32] pixels) => (float[N, 3] logits) {
            means = GlobalAveragePool(pixels)
            logits = Flatten(means)
        }""")
    monkeypatch.setattr("demur_training.make.importing.hub_graph.trace", lambda *_: graph)
    assert "differs from torch" in refusal(folder, folder.parent)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "detr", "architectures": ["DetrForSegmentation"]}, "no classifier"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "no classifier of images"),
        ({"model_type": "gpt2", "architectures": None}, "no classifier of images"),
        ({"architectures": ["ResNetModel"]}, "a backbone with no classes"),
        ({"problem_type": "regression"}, "predicts numbers"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "runs no code"),
        ({"id2label": {0: "a", 1: "b"}}, "classifier.1.bias is missing, or has another shape"),
        ({"depths": [2]}, "do not fit its config.json"),
        ({"hidden_sizes": "many"}, "cannot be loaded"),
    ],
    ids=str,
)
def test_a_model_of_another_kind_is_refused(folder, changes, cause, capfd):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "own.py").write_text("raise SystemExit('The code was run.')")
    assert cause in refusal(f"hf:{folder}", folder.parent)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("pattern", "content", "cause"),
    [
        ("config.json", None, "There is no config.json"),
        ("config.json", b'{"model_type": ', "config.json in the folder model is damaged"),
        ("config.json", b"[]", "not one that transformers or timm saved"),
        ("preprocessor_config.json", None, "Save the model's image processor"),
        ("preprocessor_config.json", b"{", "cannot be loaded"),
        ("preprocessor_config.json", b'{"do_resize": false}', "cannot prepare images"),
        ("model-00001-*", b"cut short", "safetensors in the folder model is damaged"),
        ("model-00001-*", None, "is missing"),
    ],
)
def test_a_damaged_folder_is_refused(folder, pattern, content, cause, capfd):
    (file := next(folder.glob(pattern))).unlink()
    if content:
        file.write_bytes(content)
    assert cause in refusal(folder, folder.parent)
    assert capfd.readouterr().err == ""


def test_weights_that_are_not_numbers_are_refused(folder):
    file = next(folder.glob("*.safetensors"))
    save_file({name: w * torch.nan for name, w in load_file(file).items()}, file)
    assert "NaN" in refusal(folder, folder.parent)


def test_a_pickle_is_never_opened(folder, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "was run",)

    for file in folder.glob("*.safetensors"):
        file.unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touch()))
    assert "Demur opens no pickle" in refusal(folder, tmp_path)
    assert not (tmp_path / "was run").exists()


@pytest.mark.parametrize(
    "flags",
    ["--size 64", "--mean 0", "--std 1", "--bgr", "--resize pad", "--output x", "--classes a,b"],
)
def test_a_flag_that_does_not_apply_is_refused(folder, flags):
    assert flags.split()[0] in refusal(folder, folder.parent, *flags.split())


@pytest.mark.parametrize(
    ("name", "cause"),
    [("hf:tiny/other", "has no model"), ("hf:no/such/folder", "neither"), ("hf:", "neither")],
)
def test_an_unknown_name_is_refused(hub, tmp_path, name, cause, capfd):
    assert cause in refusal(name, tmp_path)
    assert capfd.readouterr().err == ""


def test_a_hub_that_cannot_be_reached_is_named(tmp_path, monkeypatch, capfd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub_at(closed.getsockname()[1], tmp_path, monkeypatch)
        assert "Check the connection" in refusal("hf:tiny/resnet", tmp_path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("name", "extra"), [("hf:a/b", "hf"), ("timm:resnet18", "timm")])
def test_a_missing_extra_is_named(tmp_path, name, extra, monkeypatch):
    monkeypatch.setattr("demur_training.extras.find_spec", lambda module: None)
    assert f'pip install ".[{extra}]"' in refusal(name, tmp_path)


def test_telling_what_was_named_imports_no_torch():
    program = (
        "import sys; from demur_training.make.importing.hub import is_hub_model as named;"
        "assert named('timm:x') and named('.') and not named('x.onnx');"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_config_for_several_labels_tells_the_task(resnet, folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    config["problem_type"] = "multi_label_classification"
    (folder / "config.json").write_text(json.dumps(config))
    assert "is for --task multilabel" in refusal(folder, tmp_path, "--task", "classification")
    assert data.demur("import", folder, "--out", tmp_path / "m") is None
    (_, model, processor), files = resnet, write_photographs(tmp_path)
    with torch.no_grad():
        expected = model(**processor(list(map(Image.open, files)), return_tensors="pt")).logits
    found = probabilities(demur.load(tmp_path / "m"), files)
    assert found == pytest.approx(expected.sigmoid().numpy(), abs=1e-3)
