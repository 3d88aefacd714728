"""`assess` on both clients, against a real server."""

import asyncio

import numpy as np
import pytest

import demur
from tests.support.elsewhere import UNSURE_SCORES, scores_bundle
from tests.support.server import serving_forked
from tests.support.toy import CLASSES, UNSURE


def test_both_clients_send_mappings_arrays_and_images(tmp_path):
    bundle = scores_bundle(tmp_path / "remote")
    with (
        serving_forked("--model-store", bundle.folder) as server,
        demur.Client(server.url) as client,
    ):
        first = client.assess(UNSURE_SCORES, image=UNSURE, reference="cell", idempotency_key="a")
        assert first.probabilities == pytest.approx(UNSURE_SCORES)
        assert client.case(first.referral.case).reference == "cell"

        async def again():
            async with demur.AsyncClient(server.url) as other:
                return await other.assess(
                    UNSURE_SCORES, image=UNSURE, reference="cell", idempotency_key="a"
                )

        assert asyncio.run(again()) == first
        draws = np.array([[0.1, 0.2, 0.7], [0.3, 0.2, 0.5]], np.float32)
        assert client.assess(draws[0], classes=np.array(CLASSES)).prediction.label == "blue"
        assert client.assess(draws, classes=CLASSES).uncertainty.sigma_pred == pytest.approx(0.1)
        for scores, classes in [(draws, None), (draws, CLASSES[:2]), (draws * 2, CLASSES)]:
            with pytest.raises(demur.OptionError):
                client.assess(scores, classes=classes)
