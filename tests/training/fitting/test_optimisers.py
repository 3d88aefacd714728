import torch

from demur_training.make.training.optimisers import ConvMuon


def test_the_velocity_of_a_weight_without_a_gradient_ends_at_zero_and_never_turns_subnormal():
    torch.manual_seed(0)
    weight = torch.randn(4, 4, 3, 3)
    optimiser = ConvMuon([weight], lr=0.01)
    for step in range(300):
        weight.grad = torch.randn_like(weight)
        weight.grad[0] *= step == 0
        optimiser.step()
        velocity = optimiser.state[weight]["velocity"]
        assert (velocity[velocity != 0].square() >= torch.finfo().tiny).all()
    assert not velocity[0].any()
    assert velocity[1:].all()
