"""The shapes of data that is stored or sent. Nothing here runs a model or opens a database."""

from demur.schemas.arrays import Answers, Flags, Floats, Indices
from demur.schemas.assessment import Guarantee, Screening, Target, Unit, describe_population
from demur.schemas.learning import SCOUTS, Attempts, Example, Verdicts
from demur.schemas.policy import (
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
from demur.schemas.segmentation import DOUBT
from demur.schemas.tasks import TASK_FORMS, TaskName
from demur.schemas.versions import Finding
