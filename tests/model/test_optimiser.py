import torch

from splitward.model.optimiser import Optimiser, is_possible


def test_no_state_that_adamw_reaches_is_taken_for_damage():
    """Rows with a steady gradient, one that stops, none at all, and one whose square underflows."""
    weight = torch.nn.Parameter(torch.zeros(4, 64))
    optimiser, generator = Optimiser({"lora_B": weight}), torch.Generator().manual_seed(0)
    for step in range(1500):
        sizes = torch.tensor([1, step < 3, 0, 1e-25])[:, None]
        optimiser.add([sizes * torch.randn(4, 64, generator=generator)])
        optimiser.step(1e-3)
        assert (step > 5 and step % 100) or is_possible(optimiser.state())
    optimiser.weights["lora_B"][:] = 0
    assert not is_possible(optimiser.state())
