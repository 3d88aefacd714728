"""What the offline package uses of the service, besides errors, images, bundles, schemas, stats."""

from demur.draws import open_draws
from demur.draws.given import FULL_DECIMALS, are_probabilities, decimals_of, describe_fault, pack
from demur.draws.masks import MaskSource
from demur.draws.noise_bank import NoiseBank
from demur.draws.reference import (
    DRAWS_KEPT,
    probe,
    reference_draws,
    reference_file,
    relative_difference,
)
from demur.draws.stored import ALL_DRAWS, PLAIN_DRAW
from demur.files import draft_folder, locked, replacing, write_atomically
from demur.predictor import Predictor
from demur.referral.decision import Decision, Looks, decide
from demur.referral.examples import Examples
from demur.referral.familiarity import Familiarity, FeatureGroup, compress
from demur.referral.stopping import early_look
from demur.referral.targets import failures_and_trials
from demur.registry.loading import open_predictor, with_noise_rate
from demur.runtime.rewrites.transforms import fourier_basis
from demur.runtime.session import Session, open_session
from demur.runtime.trunk import FEATURES, PIXELS
from demur.settings import Device, Settings, read_settings
from demur.spreadsheet import as_text, from_text
from demur.tasks import open_task
from demur.tasks.classification import softmax
from demur.tasks.classification_scores import SCORES
from demur.tasks.dice import confusion, counted_classes, dice
from demur.tasks.prediction_sets import set_members
from demur.tasks.task import Sampled, Summary, Task, summarise
