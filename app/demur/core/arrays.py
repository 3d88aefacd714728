"""Array types. In shapes, N counts images, T draws and K classes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]
# One answer or truth an image: a class, a number, a mask as text, or a tuple of classes.
Answers = NDArray[Any]
