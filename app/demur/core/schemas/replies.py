"""A reply of any task.

Besides its fields, each has `classes` and `error_limit`, as its bundle does; `answer`, which the
task judges; `label`, the predicted class if there is one; and `only`, which drops extras.
"""

from typing import Annotated

from pydantic import Field, TypeAdapter

from demur.core.schemas.assessment import Assessment
from demur.core.schemas.regression import RegressionAssessment
from demur.core.schemas.segmentation import SegmentationAssessment

AnyAssessment = Annotated[
    Assessment | SegmentationAssessment | RegressionAssessment, Field(discriminator="task")
]
REPLIES: TypeAdapter[AnyAssessment] = TypeAdapter(AnyAssessment)
