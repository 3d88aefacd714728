"""Demur's engine under BentoML, with its adaptive batching."""

import base64
import os

import bentoml
import numpy as np

import demur


@bentoml.service(workers=1, logging={"access": {"enabled": False}}, metrics={"enabled": False})
class Peer:
    def __init__(self):
        self.model = demur.load()

    @bentoml.api(batchable=True, max_batch_size=int(os.environ.get("BATCH_SIZE", "16")))
    def predict(self, images: list[str]) -> list[dict]:
        pixels = np.array([self.model.read(base64.b64decode(image)) for image in images])
        return [assessment.model_dump(mode="json") for assessment in self.model.assess(pixels)]
