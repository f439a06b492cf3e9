"""Recompute the trunk's passes of one step, and measure how far two results lie apart."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from splitward.model.adapters import make_trainable
from splitward.model.attention import Packed
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.quantised import load_trunk
from splitward.wire.frames import Frame, pack_states, unpack_states
from splitward.wire.messages import Open

_JOINED_TOKENS = 1024
_TENSORS = "states", "output", "gradient", "returned"
_ATEN = torch.ops.aten
_MATRIX_PRODUCTS = {
    _ATEN.mm.default,
    _ATEN.addmm.default,
    _ATEN.addmm_.default,
    _ATEN.bmm.default,
    _ATEN.baddbmm.default,
}
_PRODUCTS = _MATRIX_PRODUCTS - {_ATEN.addmm_.default} | {
    _ATEN._grouped_mm.default,
    _ATEN._scaled_dot_product_flash_attention_for_cpu.default,
    _ATEN._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


@dataclass
class MicroBatch:
    """One micro-batch as the client sent and received it. Tensors are [tokens, width]."""

    lengths: tuple[int, ...]
    states: Tensor
    output: Tensor | None = None
    gradient: Tensor | None = None
    returned: Tensor | None = None


@dataclass
class Work:
    """What a trunk gives in one step."""

    outputs: list[Tensor] = field(default_factory=list)
    """One for each sequence."""
    returned: list[Tensor] = field(default_factory=list)
    """One for each sequence, unless the head is frozen."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """The adapter's, after clipping."""

    def add(self, lengths: Sequence[int], output: Tensor | None, returned: Tensor | None) -> None:
        """Add one micro-batch's [tokens, width] results."""
        for rows, packed in ((self.outputs, output), (self.returned, returned)):
            if packed is not None:
                rows += packed.detach().split(list(lengths))

    def distances(self, reference: "Work") -> dict[str, float]:
        """Relative errors of the worst sequence or tensor, since one bad one is enough.

        Also of the median token, which a few tokens sent to other experts hardly move.
        """
        outputs = _token_errors(self.outputs, reference.outputs)
        returned = _token_errors(self.returned, reference.returned)
        return {
            "output": _worst_sequence(outputs),
            "returned gradient": _worst_sequence(returned),
            "adapter gradient": _worst_tensor(self.gradients, reference.gradients),
            "output for the median token": _median_token(outputs),
            "returned gradient for the median token": _median_token(returned),
        }


class _ProductsInFloat32(TorchDispatchMode):
    """bfloat16 products by float32's kernels, which are a hundred times as fast on a CPU without
    the instructions. They round as a GPU's do: it too sums in float32 and rounds the result."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs)
        result = op(*map(_widened, args), **{key: _widened(each) for key, each in kwargs.items()})
        if isinstance(result, Tensor):
            return result.bfloat16()
        # Attention's [batch, heads, tokens] log-sums are float32 in any case.
        return tuple(each.bfloat16() if each.ndim == 4 else each for each in result)


class _ProductsInTf32(TorchDispatchMode):
    """float32 products as a GPU's matrix units may take them, from 10 bits of each operand."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _MATRIX_PRODUCTS and args[0].dtype == torch.float32:
            rounded = ((each.view(torch.int32) + 2**12) & -(2**13) for each in args[-2:])
            args = (*args[:-2], *(each.view(torch.float32) for each in rounded))
        return op(*args, **(kwargs or {}))


class _TiesBrokenOtherwise(TorchDispatchMode):
    """Routers that take the runner-up wherever it is within a share `near` of the last choice."""

    def __init__(self, near: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._near = near

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not _ATEN.topk.default:
            return op(*args, **(kwargs or {}))
        scores, count, *given = args
        dim, largest = (*given, *(-1, True)[len(given) :])[:2]
        if count == scores.shape[dim]:
            return op(*args, **(kwargs or {}))
        values, chosen = op(scores, count + 1, dim, largest)
        last, runner_up = values.narrow(dim, count - 1, 2).chunk(2, dim)
        # A probability's rounding goes with its size, and a logit's with their spread.
        spread = scores.nan_to_num(neginf=0.0).std(dim, keepdim=True)
        tied = (last - runner_up).abs() < self._near * last.abs().maximum(spread)
        for each in (values, chosen):
            taken, other = each.narrow(dim, count - 1, 2).chunk(2, dim)
            taken.copy_(other.where(tied, taken))
        return tuple(each.narrow(dim, 0, count).contiguous() for each in (values, chosen))


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value


def is_emulated(compute: Compute) -> bool:
    """Whether the device lacks instructions for this dtype."""
    return compute.dtype not in (torch.float32, Compute.choose(str(compute.device)).dtype)


class Replayer:
    """The client's own trunk. Under LoRA it holds the frozen weights of one block at a time."""

    def __init__(
        self, checkpoint: Checkpoint, opening: Open, entry: Tensor | None, compute: Compute
    ) -> None:
        _, blocks, _ = opening.cut.ranges(checkpoint.blocks)
        tuning = opening.tuning
        self._trunk = load_trunk(
            checkpoint, blocks, compute, tuning.quantize, stream=not tuning.full
        )
        self._entry = None if entry is None else entry.to(compute.device)
        self.weights = make_trainable(tuning, self._trunk)

    def run(
        self,
        state: Mapping[str, Tensor],
        passes: Sequence[MicroBatch],
        scale: float,
        wire: torch.dtype,
        *,
        tf32: bool = False,
        ties: float = 0.0,
    ) -> Work:
        """Recompute a step. Inputs are rounded as the wire rounded them, and results are not.

        With `ties`, each router chooses otherwise between experts whose scores are that near.
        """
        mode: Any = _ProductsInFloat32 if is_emulated(self._trunk.compute) else nullcontext
        with _TiesBrokenOtherwise(ties) if ties else (_ProductsInTf32 if tf32 else mode)():
            return self._run(state, passes, scale, wire)

    @torch.enable_grad()
    def _run(
        self,
        state: Mapping[str, Tensor],
        passes: Sequence[MicroBatch],
        scale: float,
        wire: torch.dtype,
    ) -> Work:
        compute = self._trunk.compute
        for name, weight in self.weights.items():
            weight.data.copy_(state[name])
        work = Work(gradients={name: torch.zeros_like(state[name]) for name in self.weights})
        for each in _joined(passes):
            states = over_wire(each.states, wire).to(compute.device).requires_grad_()
            entering = states if self._entry is None else states.float() @ self._entry
            output = self._trunk(entering, Packed(each.lengths), recompute=True)
            returned = None
            if each.gradient is not None:
                returned, *gradients = torch.autograd.grad(
                    output,
                    [states, *self.weights.values()],
                    over_wire(each.gradient, wire).to(output),
                )
                for total, gradient in zip(work.gradients.values(), gradients, strict=True):
                    total.add_(gradient.to(total), alpha=scale)
            work.add(each.lengths, output, None if each.returned is None else returned)
        return work


def _joined(passes: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
    """Neighbours as one pass, so that the weights are read less often and cores are better used."""
    group: list[MicroBatch] = []
    for each in passes:
        tokens = sum(len(one.states) for one in (*group, each))
        if group and (tokens > _JOINED_TOKENS or _missing(each) != _missing(group[0])):
            yield _join(group)
            group = []
        group.append(each)
    if group:
        yield _join(group)


def _missing(part: MicroBatch) -> list[bool]:
    return [getattr(part, name) is None for name in _TENSORS]


def _join(group: Sequence[MicroBatch]) -> MicroBatch:
    columns = ([getattr(each, name) for each in group] for name in _TENSORS)
    tensors: list[Any] = [None if some[0] is None else torch.cat(some) for some in columns]
    return MicroBatch(tuple(length for each in group for length in each.lengths), *tensors)


def over_wire(states: Tensor, wire: torch.dtype) -> Tensor:
    """The states as they arrive after crossing in the dtype `wire`."""
    return unpack_states(Frame("", tensors=pack_states(states, wire)), *states.shape).to(states)


def _token_errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[Tensor]:
    # Token by token, since the first token's state would drown out all the others.
    return [
        _relative((mine.float() - theirs).norm(dim=1), theirs.float().norm(dim=1), floor=1.0)
        for mine, theirs in zip(found, expected, strict=True)
    ]


def _worst_sequence(errors: Sequence[Tensor]) -> float:
    return _worst([each.square().mean().sqrt() for each in errors])


def _median_token(errors: Sequence[Tensor]) -> float:
    return _worst([torch.cat(list(errors)).median()] if errors else [])


def _worst_tensor(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    # Tensor by tensor, since Adam moves one with a small gradient as far as any other.
    gaps = torch.stack([(found[name] - value).norm() for name, value in expected.items()])
    sizes = torch.stack([value.norm() for value in expected.values()])
    return _worst(list(_relative(gaps, sizes, floor=0.01)))


def _relative(gaps: Tensor, sizes: Tensor, floor: float) -> Tensor:
    """A size under `floor` times the typical one is mostly rounding, and counts as that."""
    typical = float(sizes[sizes > 0].median()) if sizes.any() else 1e-6
    return gaps / sizes.clamp_min(floor * typical)


def _worst(errors: Sequence[Tensor]) -> float:
    return float(torch.stack(list(errors)).nan_to_num(torch.inf).max()) if errors else 0.0
