"""A program that uses each public Python name."""

import asyncio
import inspect
import io
import shutil

import numpy as np
import torch
from PIL import Image

import demur
import demur_training
from demur.cluster import application

from .steady import FRESH, steady

ERRORS = [
    demur.BundleError,
    demur.DataError,
    demur.DeviceError,
    demur.ExportError,
    demur.ImageError,
    demur.LimitError,
    demur.NotFoundError,
    demur.OptionError,
    demur.ServiceError,
]


def run(service):
    # Calling it would need Ray, which passes one dictionary.
    inspect.signature(application).bind({})
    answers = {
        "names": dict.fromkeys(demur.__all__, True),
        "errors": {kind.__name__: issubclass(kind, demur.DemurError) for kind in ERRORS},
        "load": use_a_model(service),
        "Client": use_the_client(service),
        "AsyncClient": asyncio.run(use_the_async_client(service)),
        "export": export_a_network(service),
    }
    return steady(answers, FRESH)


def brief(result):
    assert isinstance(result, demur.Assessment)
    return [result.prediction.label, result.prediction.probability, result.referral.refer]


def refusal(kind, call, *arguments, **options):
    """The code of the error that the call must raise."""
    try:
        call(*arguments, **options)
    except kind as error:
        return error.code
    raise AssertionError(f"{call} raised no {kind.__name__}.")


def use_a_model(service):
    folder, file = service.release / "models" / "colours", service.release / "images" / "red.png"
    model = demur.load(folder, device="cpu")
    picture = Image.open(io.BytesIO(file.read_bytes()))
    inputs = [file, str(file), file.read_bytes(), picture, np.asarray(picture)]
    result = model.predict(file, policy="mean", samples=3, include_draws=True)
    damaged = shutil.copytree(folder, service.scratch / "damaged")
    (damaged / "head.onnx").write_bytes(b"not a graph")
    huge = io.BytesIO()
    Image.new("1", (9_000, 9_000)).save(huge, "PNG")
    return {
        "name": model.name,
        "classes": list(model.classes),
        "inputs": [brief(model.predict(image)) for image in inputs],
        "result": result.model_dump(mode="json"),
        "attributes": [result.uncertainty.sigma_pred, result.draws.values, result.model.version],
        "refusals": [
            refusal(demur.BundleError, demur.load, damaged),
            refusal(demur.NotFoundError, demur.load, "absent"),
            refusal(demur.NotFoundError, model.predict, file, policy="absent"),
            refusal(demur.OptionError, model.predict, file, samples=1),
            refusal(demur.ImageError, model.predict, b"some words"),
            refusal(demur.LimitError, model.predict, huge.getvalue()),
        ],
    }


def use_the_client(service):
    red, grey = (service.release / "images" / name for name in ("red.png", "grey.png"))
    key = service.secrets["keys"]["line-4"]
    with demur.Client(service.url, key=key, timeout=60, retry_seconds=5) as client:
        referred = client.predict(grey, reference="r", group="g", idempotency_key="python-1")
        case = client.case(referred.referral.case)
        assert isinstance(case, demur.Case)
        options = {"model": "colours", "policy": "mean", "samples": 3, "include_draws": True}
        good, bad = client.predict_many(
            [red, b"some words"], references=["a", "b"], queue=False, **options
        )
        closed = client.wait_for_verdict(service.secrets["closed_case"], timeout=5)
        return {
            "classes": list(client.classes(model="colours")),
            "predict": brief(referred),
            "predict_many": [brief(good), isinstance(bad, demur.ImageError), bad.code],
            "case": case.model_dump(mode="json"),
            "verdict": [closed.state, closed.verdict.outcome, closed.verdict.label],
            "history": [entry.action for entry in closed.history],
            "no verdict": refusal(demur.ServiceError, client.wait_for_verdict, case.id, timeout=0),
        }


async def use_the_async_client(service):
    red, closed = service.release / "images" / "red.png", service.secrets["closed_case"]
    key = service.secrets["keys"]["line-4"]
    async with demur.AsyncClient(service.url, key, timeout=60, retry_seconds=5) as client:
        return {
            "classes": list(await client.classes()),
            "predict": brief(await client.predict(red, queue=False)),
            "predict_many": [brief(each) for each in await client.predict_many([red], queue=False)],
            "state": (await client.case(closed)).state,
            "verdict": (await client.wait_for_verdict(closed, timeout=5)).verdict.label,
        }


def export_a_network(service):
    """A new bundle's version and numbers are not frozen, only that it works."""
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    out = service.scratch / "parts"
    options = {"classes": ["good", "scratched"], "size": 8, "colour": "grey", "resize": "pad"}
    options |= {"mean": 0.5, "std": 0.25, "intensity_range": (0, 4_095), "samples": 5, "seed": 1}
    refusals = [refusal(demur.ExportError, demur_training.export, network, out, **options)]
    demur_training.add_dropout(network, rate=0.2, before=["1"])
    absent = {"training_data": service.scratch / "absent"}
    refusals += [refusal(demur.DataError, demur_training.export, network, out, **options, **absent)]
    model = demur.load(demur_training.export(network, out, **options), device="cpu")
    result = model.predict(service.release / "images" / "noise.png")
    return {
        "refusals": refusals,
        "model": [model.name, list(model.classes)],
        "result": [result.samples, result.referral.refer, list(result.referral.reasons)],
    }
