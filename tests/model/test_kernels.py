"""The quicker forms of norms and adapters, run on the CPU against the stock modules."""

import pytest
import torch
from tiny import BLOCKS, FAMILIES, WIDTH, save_model
from torch.utils._python_dispatch import TorchDispatchMode

from splitward.model.adapters import make_trainable
from splitward.model.attention import Packed
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.model.kernels import fuse_adapters, fuse_norms
from splitward.model.slices import Slice
from splitward.settings import AdapterSettings

CPU = Compute.choose("cpu", "float32")


def adapted(checkpoint):
    """Every block, with norms, biases and adapters that are not at their neutral start.

    It changes frozen weights, so no other test may share its checkpoint.
    """
    part = Slice(checkpoint, range(BLOCKS), CPU)
    weights = make_trainable(AdapterSettings(), part)
    generator = torch.Generator().manual_seed(0)
    for name, weight in part.named_parameters():
        if weight.ndim == 1 or "lora_B" in name:
            weight.data = 0.3 * torch.randn(weight.shape, generator=generator)
    return part, list(weights.values())


def derivatives(part, weights):
    """The output, its gradients, and the gradient of those, which attacks take."""
    states = torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(1)).requires_grad_()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        output = part(states, Packed([4, 5]))
    first = torch.autograd.grad(output.sin().sum(), [states, *weights], create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), states)
    return output, *first, *second


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_blocks_give_the_stock_derivatives(family, tmp_path, monkeypatch):
    monkeypatch.setattr("splitward.model.adapters.fuse_adapters", lambda model: None)
    part, weights = adapted(open_checkpoint(save_model(tmp_path, family)))
    expected = derivatives(part, weights)
    fuse_norms(part)
    fuse_adapters(part)
    fused = {type(each).__name__ for each in part.modules() if "forward" in vars(each)}
    assert "Linear" in fused
    # Gemma's norms add one to their weight, and the GPTs' subtract a mean.
    assert any("Norm" in name for name in fused) == (not family.startswith(("gemma", "gpt")))
    for found, wanted in zip(derivatives(part, weights), expected, strict=True):
        assert (found - wanted).norm() <= 1e-3 * wanted.norm()


def test_a_fused_adapter_follows_a_layer_whose_product_is_replaced_later(tiny_folder):
    part, _ = adapted(open_checkpoint(tiny_folder))
    layer, states = part.block(0).mlp.up_proj, torch.ones(3, WIDTH)
    before, product = layer(states), layer.base_layer.forward
    layer.base_layer.forward = lambda rows: product(rows) + 1
    torch.testing.assert_close(layer(states), before + 1)


def test_a_recomputed_block_leaves_out_its_last_product(tiny_folder):
    part, weights = adapted(open_checkpoint(tiny_folder))
    states, large = torch.ones(5, WIDTH, requires_grad=True), []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            large.append(op is torch.ops.aten.addmm_.default)
            return op(*args, **kwargs or {})

    with Products():
        torch.autograd.grad(part(states, Packed([5]), recompute=True).sum(), [states, *weights])
    assert sum(large) == BLOCKS * (7 + 6 + 7)
