"""Demur's engine under LitServe. Usage: peer_litserve.py PORT BATCH_SIZE WAIT_SECONDS [fast]"""

import base64
import sys

import litserve

import demur


class Api(litserve.LitAPI):
    def setup(self, device):
        self.model = demur.load()

    def decode_request(self, request):
        return self.model.read(base64.b64decode(request["image"]))

    def predict(self, pixels):
        return self.model.assess(pixels)

    def encode_response(self, assessment):
        return assessment.model_dump(mode="json")


if __name__ == "__main__":
    api = Api(max_batch_size=int(sys.argv[2]), batch_timeout=float(sys.argv[3]))
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=sys.argv[4:] == ["fast"])
    server.run("127.0.0.1", sys.argv[1], log_level="warning", generate_client_file=False)
