"""`/v2`: the Open Inference Protocol of KServe and Triton, with its binary tensor extension."""

from demur.api.open_inference.routes import router
from demur.api.open_inference.wire import HEADER_LENGTH

__all__ = ["HEADER_LENGTH", "router"]
