"""Usage: triton_caller.py HOST:PORT KEY FILE... Runs in tritonclient's own environment."""

import base64
import json
import sys
from pathlib import Path

import numpy as np
from tritonclient import http
from tritonclient.utils import InferenceServerException

address, key, *paths = sys.argv[1:]
client, headers = http.InferenceServerClient(address), {"Authorization": f"Bearer {key}"}
files = [Path(path).read_bytes() for path in paths]
metadata = client.get_model_metadata("colours", headers=headers)
names = [output["name"] for output in metadata["outputs"]]


def infer(array, datatype, *, binary, **options):
    tensor = http.InferInput("image", array.shape, datatype)
    tensor.set_data_from_numpy(array, binary_data=binary)
    wanted = None if binary else [http.InferRequestedOutput(name, False) for name in names]
    try:
        # A copy, since the client leaves one request's JSON length in it for the next.
        result = client.infer("colours", [tensor], outputs=wanted, headers={**headers}, **options)
    except InferenceServerException as error:
        return {"status": error.status(), "error": error.message()}
    return {name: result.as_numpy(name).tolist() for name in names}


pixels = np.array([[[(250, 10, 10)] * 24] * 16, [[(128, 126, 127)] * 24] * 16], np.uint8)
encoded = np.array([base64.b64encode(file) for file in files], object)
report = {
    "health": [client.is_server_live(), client.is_server_ready()],
    "ready": [client.is_model_ready(name, headers=headers) for name in ("colours", "absent")],
    "server": client.get_server_metadata(headers=headers),
    "metadata": metadata,
    "answers": [
        infer(np.array(files, object), "BYTES", binary=True),
        infer(encoded, "BYTES", binary=False, model_version=metadata["versions"][0]),
        infer(pixels, "UINT8", binary=True, request_id="7"),
        infer(pixels, "UINT8", binary=False, parameters={"policy": "risk-2"}),
    ],
    "junk": infer(np.array([b"junk"], object), "BYTES", binary=True),
}
print(json.dumps(report, default=bytes.decode))
