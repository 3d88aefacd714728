"""FGSM, BIM and noise of the same size. Each gives whole bytes, as an upload would."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.adversarial.gradients import as_planes

ATTACKS = ("FGSM", "BIM-A", "BIM-B")


def attack(network, predict, pixels, labels, reach, steps):
    """Follow the gradient of `network`, and move no value by more than `reach`.

    BIM-A stops as soon as `predict` is wrong, and BIM-B takes every step.
    """
    clean = pixels.astype(int)

    def moved(images, by):
        return (images + by).clip(clean - reach, clean + reach).clip(0, 255).astype(np.uint8)

    one_step = moved(clean, reach * uphill(network, pixels, labels))
    first, last, right = pixels.copy(), pixels, np.arange(len(pixels))
    for _ in range(steps):
        last = moved(last, uphill(network, last, labels))
        if len(right):
            first[right] = last[right]
            right = right[predict(last[right]) == labels[right]]
    return dict(zip(ATTACKS, (one_step, first, last), strict=True))


def uphill(network, pixels, labels):
    """The sign of the cross-entropy's gradient, without the factor that can round to zero."""
    planes = as_planes(pixels).requires_grad_()
    logits = network(planes)
    own = functional.one_hot(torch.tensor(labels), logits.shape[1]).bool()
    (logits.masked_fill(own, -torch.inf).logsumexp(1) - logits[own]).sum().backward()
    return planes.grad.sign().permute(0, 2, 3, 1).int().numpy()


def equally_noisy(pixels, attacked, generator):
    """The attack's own changes, in shuffled places and with random signs."""
    changes = (attacked.astype(int) - pixels).reshape(len(pixels), -1)
    changes = generator.permuted(changes, axis=1) * generator.choice([-1, 1], changes.shape)
    changes = changes.reshape(pixels.shape)
    outside = (pixels + changes < 0) | (pixels + changes > 255)
    return (pixels + np.where(outside, -changes, changes)).clip(0, 255).astype(np.uint8)
