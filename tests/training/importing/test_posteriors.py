"""The last layer's posteriors, against independent oracles."""

import numpy as np
import pytest
from scipy import special

from demur.runtime.session import open_session
from demur_training.graphs.assembly import EMPTY_MODEL, LAYER_INPUT, laplace_draws
from demur_training.graphs.builder import cut_model, float_tensor
from demur_training.graphs.laplace import Curvature, fit_prior
from demur_training.tasks.classification.last_layer import sample_last_layer

GENERATOR = np.random.default_rng(0)
INPUTS = (GENERATOR.normal(0.5, 1, (60, 5)) * [3, 1, 1, 0.3, 0.1]).astype(np.float32)
WEIGHTS = GENERATOR.normal(0, 0.5, (5, 4)).astype(np.float32)
PRIOR = 2.0


def covariances(inputs):
    curvature = Curvature.measure(INPUTS, INPUTS @ WEIGHTS)
    axes, deviations = curvature.output_axes, curvature.deviations(inputs, PRIOR)
    return np.einsum("ik,nk,jk->nij", axes, deviations**2, axes)


def test_laplace_equals_the_inverse_of_the_whole_kronecker_product():
    chances = special.softmax(INPUTS @ WEIGHTS, axis=1).astype(np.float64)
    outputs = sum(np.diag(p) - np.outer(p, p) for p in chances)
    of_weights = np.linalg.inv(np.kron(outputs, INPUTS.T @ INPUTS / 60) + PRIOR * np.eye(20))
    of_biases = np.linalg.inv(outputs + PRIOR * np.eye(4))
    for row, found in zip(INPUTS[:3], covariances(INPUTS[:3]), strict=True):
        jacobian = np.kron(np.eye(4), row)
        assert found == pytest.approx(jacobian @ of_weights @ jacobian.T + of_biases, rel=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_laplace_equals_laplace_torch():
    oracle = pytest.importorskip("laplace", reason="see tests/support/laplace.txt")
    import torch

    network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(5, 4))
    network[1].weight.data, network[1].bias.data = torch.tensor(WEIGHTS.T.copy()), torch.zeros(4)
    images = torch.utils.data.TensorDataset(torch.tensor(INPUTS), torch.zeros(60, dtype=torch.long))
    theirs = oracle.Laplace(network, "classification", "last_layer", "kron", prior_precision=PRIOR)
    theirs.fit(torch.utils.data.DataLoader(images, batch_size=25))
    _, expected = theirs._glm_predictive_distribution(torch.tensor(INPUTS[:9]))
    assert covariances(INPUTS[:9]) == pytest.approx(expected.numpy(), rel=1e-3)


@pytest.mark.parametrize("prior", [0.01, 100])
@pytest.mark.parametrize(("images", "most_weights"), [(6, 1_000), (200, 5_000)])
def test_the_graph_gives_the_same_deviations_and_is_small_for_few_images(
    images, most_weights, prior
):
    generator = np.random.default_rng(3)
    inputs = generator.normal(1, 1, (images + 5, 64)).astype(np.float32)
    curvature = Curvature.measure(inputs[5:], generator.normal(size=(images, 4)))
    trunk = laplace_draws(curvature, prior, samples=2).trunk
    ends = [float_tensor(LAYER_INPUT, "N", 64)], [float_tensor("deviations", "N", 4)]
    graph = cut_model(EMPTY_MODEL, trunk.nodes, *ends, trunk.weights)
    [found] = open_session(graph.SerializeToString(), "cpu", None).run(None, {LAYER_INPUT: inputs})
    assert found == pytest.approx(curvature.deviations(inputs, prior), rel=1e-4)
    assert sum(np.prod(tensor.dims) for tensor in trunk.weights) < most_weights


def test_the_prior_is_wide_only_for_a_network_that_is_too_sure():
    generator = np.random.default_rng(1)
    inputs = generator.normal(0, 1, (3_000, 5)).astype(np.float32)
    logits = 2 * inputs @ WEIGHTS
    labels = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)

    def spread(factor):
        curvature = Curvature.measure(inputs[:3], factor * logits[:3])
        prior = fit_prior(curvature, inputs, factor * logits, labels)
        return np.median(curvature.deviations(inputs, prior))

    assert spread(1) < 0.6
    assert spread(5) > 3


def test_sgld_samples_the_posterior_that_importance_sampling_finds():
    generator = np.random.default_rng(2)
    inputs = generator.normal(1, 1, (40, 1)).astype(np.float32)
    labels = (generator.random(40) < special.expit(inputs[:, 0] - 1)).astype(int)
    logits = np.column_stack([np.zeros(40), 0.2 * inputs[:, 0]]).astype(np.float32)

    # Only the difference between the two classes' weights meets the data.
    tried = generator.normal(0, (2 / PRIOR) ** 0.5, (100_000, 2))
    margins = logits[:, 1] + tried[:, :1] * inputs[:, 0] + tried[:, 1:]
    weights = special.softmax(special.log_expit(margins * (2 * labels - 1)).sum(axis=1))
    mean = weights @ tried
    deviation = np.sqrt(weights @ (tried - mean) ** 2)

    samples = sample_last_layer(inputs, logits, labels, PRIOR, 600, seed=0)
    differences = samples[..., 1] - samples[..., 0]
    assert differences.mean(axis=0) == pytest.approx(mean, abs=0.25 * deviation.min())
    assert differences.std(axis=0) == pytest.approx(deviation, rel=0.15)
    assert np.abs(mean).min() > deviation.max(), "The prior alone must not pass."
