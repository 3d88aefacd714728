"""`/v2`: the Open Inference Protocol of KServe and Triton, with its binary tensor extension."""

from demur.http.routes.open_inference.routes import router
from demur.http.routes.open_inference.wire import HEADER_LENGTH
