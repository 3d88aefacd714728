"""The shapes of data that is stored or sent. Nothing here runs a model or opens a database."""

from demur.core.schemas.arrays import Answers, Flags, Floats, Indices
from demur.core.schemas.assessment import Guarantee, Screening, Target, Unit, describe_population
from demur.core.schemas.learning import SCOUTS, Attempts, Example, Verdicts
from demur.core.schemas.policy import (
    ALL_SCORES,
    CLASS_SCORES,
    SIX_SCORES,
    STOPPABLE,
    UNCALIBRATED_NAME,
    Alternative,
    Budget,
    Evidence,
    Intervals,
    Policy,
    PredictionSets,
    ScoreName,
    Stopping,
    uncalibrated,
)
from demur.core.schemas.segmentation import DOUBT
from demur.core.schemas.tasks import TASK_FORMS, TaskName
from demur.core.schemas.versions import Finding
