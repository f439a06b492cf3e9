"""Chunked logits and attention give what whole ones do."""

import pytest
import torch
from tiny import FAMILIES, VOCABULARY, save_model
from torch.nn.functional import cross_entropy

from splitward.model.attention import Packed, Rule
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.model.slices import Slice


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_measure_of_two_tails_logits_has_the_same_gradients(
    family, learns, tmp_path, monkeypatch
):
    monkeypatch.setattr("splitward.model.logits._CHUNK_NUMBERS", 16 * VOCABULARY)
    checkpoint = open_checkpoint(str(save_model(tmp_path, family, initializer_range=0.2)))
    tail = Slice(checkpoint, range(2, 4), Compute.choose("cpu", "float32")).requires_grad_(learns)
    states = [torch.randn(50, 64, requires_grad=True) for _ in range(2)]
    inputs = [*states, *(weight for weight in tail.parameters() if learns)]
    layout, keep, weights = Packed([20, 30]), torch.randperm(50)[:41], torch.rand(41)

    def measure(one, other):
        return cross_entropy(one, other.softmax(1), reduction="none")

    expected = measure(*(tail.logits(each, layout, keep) for each in states))
    one, other = (tail.chunked_logits(each, layout, keep) for each in states)
    found = one.by_row(measure, other)
    assert one.chunk == 16
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each @ weights, inputs) for each in (found, expected)),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("queries", [41, 25])
@pytest.mark.parametrize(("window", "softcap"), [(5, None), (19, 0.5), (None, 0.5), (None, None)])
def test_attention_has_the_same_output_and_gradients(window, softcap, queries, monkeypatch):
    torch.manual_seed(0)
    shapes = (2, 4, queries, 8), (2, 2, 41, 8), (2, 2, 41, 8)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def attended():
        output = Rule(0, True, 0.3, window, softcap).attend(*inputs)
        # Attacks that match gradients differentiate twice, which the fused kernel cannot.
        found = torch.autograd.grad(output.sin().sum(), inputs, create_graph=bool(softcap))
        return output, found, softcap and torch.autograd.grad(found[0].square().sum(), inputs)

    expected = attended()
    monkeypatch.setattr("splitward.model.attention._LONGEST_WHOLE", 10)
    monkeypatch.setattr("splitward.model.attention._QUERIES_AT_ONCE", 8)
    torch.testing.assert_close(attended(), expected, atol=1e-4, rtol=1e-4)
