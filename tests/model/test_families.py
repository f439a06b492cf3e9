"""Every causal model type against the stock model, and the named families in every use."""

import pytest
import torch
from families import (
    CPU,
    KINDS,
    LENGTHS,
    NAMED,
    cut_up,
    gap,
    listed_as_matching,
    load_stock,
    random_ids,
    save_with_tokenizer,
    through,
    walk_one,
)
from tiny import opening_alike

from splitward.attacks.solvers.prefixes import Prefixes
from splitward.data.batches import pack
from splitward.errors import InputError
from splitward.model.adapters import make_trainable, trainable_shapes
from splitward.model.attention import Cache, Continued, Packed, Rule
from splitward.model.cache import Caches
from splitward.model.checkpoint import open_checkpoint
from splitward.model.comparison import COVERED
from splitward.model.compute import Compute
from splitward.model.openings import Shared
from splitward.model.slices import Slice
from splitward.model.streamed import StreamedSlice
from splitward.schemes.offload.slices import OffloadedSlice
from splitward.settings import AdapterSettings


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_matches_the_stock_model_or_is_refused(kind, tmp_path):
    outcome, detail = walk_one(kind, tmp_path)
    must_match = kind in COVERED or kind in listed_as_matching()
    assert outcome == "matches" or (outcome == "refused" and not must_match), detail


def test_the_named_families_are_covered_and_the_covered_are_walked():
    assert set(NAMED) <= COVERED <= set(KINDS)


@pytest.fixture(scope="module", params=[*NAMED, "qwen2_moe"])
def folder(request, tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp(request.param), request.param)


@torch.no_grad()
def test_cached_passes_give_the_stock_logits(folder):
    """Two prompts, one of them padded, then tokens for both at once, then several for one."""
    slices, stock = cut_up(open_checkpoint(folder)), load_stock(folder)
    one, other = random_ids(42).split([24, 18])
    caches = [Caches() for _ in slices]

    def run(rows, pieces, real=()):
        lengths = [len(piece) for piece in pieces]
        layouts = [each.next(rows, lengths, real) for each in caches]
        return through(slices, torch.cat(pieces), layouts).split(lengths)

    padded, prompt = run([0, 1], [torch.cat([one[:3], other[:6]]), other[:9]], real=[3, 9])
    steps = [run([0, 1], [one[None, 3 + n], other[None, 9 + n]]) for n in range(9)]
    rest = run([0], [one[12:]])
    found = [padded[:3], *(s[0] for s in steps), *rest], [prompt, *(s[1] for s in steps)]
    for ids, pieces in zip((one, other), found, strict=True):
        assert gap(torch.cat(pieces), stock(input_ids=ids[None], use_cache=False).logits[0]) < 1e-4


@pytest.mark.parametrize("opening", [9, 67])
def test_a_shared_opening_has_the_logits_and_gradients_of_whole_sequences(folder, opening):
    slices, examples = cut_up(open_checkpoint(folder)), opening_alike(3, opening)
    weights = list(make_trainable(AdapterSettings(full=True), *slices).values())
    whole, shared = pack(examples, CPU.device), pack(examples, CPU.device, 1000)
    layout = Packed(whole.lengths)
    expected = through(slices, whole.ids, [layout] * 3)
    found = through(slices, shared.ids, [Shared(layout, shared.openings)] * 3)[shared.openings.rows]
    assert gap(found, expected) < 1e-4
    gradients = (
        torch.autograd.grad(each.sin().sum(), weights, materialize_grads=True)
        for each in (found, expected)
    )
    assert gap(*(torch.cat([each.flatten() for each in some]) for some in gradients)) < 1e-3


def test_a_continued_pass_has_the_gradient_of_a_whole_one(folder):
    head, cache = Slice(open_checkpoint(folder), range(2), CPU), Cache()
    before, after = head.embed(random_ids(12)).split([8, 4])
    with torch.no_grad():
        head(before, Continued([cache], [8]))
    after = after.clone().requires_grad_()
    outputs = head(after, Continued([cache], [4])), head(torch.cat([before, after]), Packed([12]))
    found, expected = (torch.autograd.grad(each[-4:].sin().sum(), after)[0] for each in outputs)
    assert gap(found, expected) < 1e-4


@torch.no_grad()
def test_an_attacks_trials_give_the_states_of_whole_sequences(folder):
    head, ids = Slice(open_checkpoint(folder), range(3), CPU), random_ids(25)
    lengths, places = [14, 11], torch.tensor([0, 3, 3, 4, 13, 14, 22, 22])

    def states(ids):
        return head(head.embed(ids), Packed(lengths))

    prefixes, later = Prefixes(head, lengths), torch.arange(9, 25)
    prefixes.write(torch.arange(25), ids.where(torch.arange(25) < 9, 7))
    assert gap(prefixes.write(later, ids[later]), states(ids)[later]) < 1e-4
    tried = torch.arange(50, 58)
    expected = [states(ids.index_fill(0, p, t))[p] for p, t in zip(places, tried, strict=True)]
    assert gap(prefixes.trial(places, tried), torch.stack(expected)) < 1e-4


def test_a_trunk_reads_only_its_own_blocks_and_streams_alike(folder, monkeypatch):
    checkpoint, read = open_checkpoint(folder), []
    raw = checkpoint._raw
    monkeypatch.setattr(checkpoint, "_raw", lambda name: read.append(name) or raw(name))
    states = torch.randn(20, checkpoint.width, generator=torch.Generator().manual_seed(0))
    for compute in (CPU, Compute.choose("cpu", "bfloat16")):
        streamed = StreamedSlice(checkpoint, range(1, 3), compute)(states, Packed([12, 8]))
        held = Slice(checkpoint, range(1, 3), compute)(states, Packed([12, 8]))
        assert torch.equal(streamed, held)
    own = {name for name in checkpoint.stored if ".layers.1." in name or ".layers.2." in name}
    assert set(read) == own


def test_an_adapters_shapes_are_known_without_making_it(folder):
    checkpoint, tuning = open_checkpoint(folder), AdapterSettings(rank=3)
    made = make_trainable(tuning, Slice(checkpoint, range(1, 3), CPU))
    shapes = trainable_shapes(checkpoint, range(1, 3), tuning)
    assert list(shapes.items()) == [(name, each.shape) for name, each in made.items()]


def test_full_fine_tuning_has_the_stock_gradients(folder):
    checkpoint, stock, ids = open_checkpoint(folder), load_stock(folder), random_ids(sum(LENGTHS))
    slices, full = cut_up(checkpoint), AdapterSettings(full=True)
    weights = make_trainable(full, *slices)
    trunk = {name for name, _ in slices[1].model.named_parameters() if name in weights}
    assert trunk == trainable_shapes(checkpoint, range(1, 3), full).keys()
    through(slices, ids, [Packed(LENGTHS)] * 3).logsumexp(1).sum().backward()
    for one in ids.split(LENGTHS):
        stock(input_ids=one[None], use_cache=False).logits.logsumexp(2).sum().backward()
    expected = {name: each.grad for name, each in stock.named_parameters() if each.grad is not None}
    assert weights.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (weights[name].grad - gradient).norm() < 1e-3 * gradient.norm() + 1e-5, name


@pytest.mark.parametrize("reach", [{"window": 200}, {"chunk": 1060}, {"chunk": 300}], ids=str)
def test_sinks_and_chunks_over_a_long_sequence(reach):
    """Past 1,024 keys the scores are made a few queries at a time, and again for the gradient."""
    torch.manual_seed(0)
    shapes = (1, 2, 1100, 4), (1, 1, 1100, 4), (1, 1, 1100, 4), (2,)
    query, key, value, sinks = inputs = [torch.randn(each, requires_grad=True) for each in shapes]
    rule = Rule(0, True, 0.5, reach.get("window"), None, reach.get("chunk"), sinks)
    row, column = torch.arange(1100)[:, None], torch.arange(1100)
    size = rule.chunk or 1100
    seen = (
        (column <= row) & (row - column < (rule.window or 1100)) & (row // size == column // size)
    )
    shares = (0.5 * query @ key.mT).exp() * seen
    expected = shares / (shares.sum(3, keepdim=True) + sinks.exp()[:, None, None]) @ value
    found = rule.attend(query, key, value)
    assert gap(found, expected) < 1e-5
    gradients = (torch.autograd.grad(each.sin().sum(), inputs) for each in (found, expected))
    assert max(map(gap, *gradients)) < 1e-4


def test_an_offload_takes_experts_and_refuses_a_layer_that_runs_once_for_each_record(tmp_path):
    def offload(kind):
        checkpoint = open_checkpoint(save_with_tokenizer(tmp_path / kind, kind))
        return OffloadedSlice(checkpoint, range(4), CPU, lambda _: True, None)

    layers = [path for product in offload("llama4").products for path in product.layers]
    assert any("shared_expert" in path for path in layers)
    assert not any("router" in path for path in layers)
    with pytest.raises(InputError, match="passes once"):
        offload("lfm2")
