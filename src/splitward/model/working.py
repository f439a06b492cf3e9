"""The working memory of a block that does not show in its weights' shapes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from splitward.model.blocks import find_cache_argument, is_mixer
from splitward.model.compute import Compute
from splitward.model.skeleton import Skeleton

MIXER_TOKENS = 256
"""A state-space layer pads a sequence to whole chunks, which are of this length or less."""


def score_bytes(skeleton: Skeleton, compute: Compute, tokens: int) -> int:
    """About what attention's scores take in one block, where no kernel hides them."""
    config = skeleton.checkpoint.config
    has_sinks = any(name.endswith(".sinks") for name in skeleton.shapes)
    unfused = has_sinks or _largest(config, "attn_logit_softcapping")
    slow = compute.dtype == torch.bfloat16 and not compute.is_accelerator
    side = min(tokens, 1024 if unfused else 768 if slow else 0)
    if _largest(config, "v_head_dim") and not compute.is_accelerator:
        side = tokens  # The CPU's kernel takes only values that are as wide as the keys.
    pairs = side * max(side, tokens // 8)
    return 5 * _largest(config, "num_attention_heads") * pairs * compute.dtype.itemsize


def cached_numbers(skeleton: Skeleton) -> int:
    """About how many numbers generation keeps of a token, in all blocks.

    A recurrence keeps some 128 numbers a channel, which are spread over as many tokens.
    """
    checkpoint, config = skeleton.checkpoint, skeleton.checkpoint.config
    heads = _largest(config, "num_attention_heads") or 1
    shared = _largest(config, "num_key_value_heads") or heads
    each = _largest(config, "qk_head_dim") or _largest(config, "head_dim")
    channels = sum(m.in_channels for m in skeleton.model.modules() if isinstance(m, nn.Conv1d))
    return 2 * checkpoint.blocks * shared * (each or checkpoint.width // heads) + channels


def _largest(config: Any, name: str) -> int:
    """A number of the configuration, which may differ from block to block. 0 if it has none."""
    blocks = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return max(math.ceil(getattr(each, name, None) or 0) for each in blocks)


@torch.enable_grad()
def mixer_bytes(skeleton: Skeleton) -> int:
    """What a token takes in a state-space or linear-attention layer, by a trial on no numbers.

    Their stock code makes tensors far larger than any that enters or leaves a matrix.
    """
    mixer = next(filter(is_mixer, skeleton.model.modules()), None)
    if not mixer or not (cache := find_cache_argument(mixer)):
        return 0
    states = torch.empty(1, MIXER_TOKENS, skeleton.checkpoint.width, device="meta")
    kept: dict[int, Tensor] = {}

    def note(saved: Tensor) -> Tensor:
        if not isinstance(whole := saved if saved._base is None else saved._base, nn.Parameter):
            kept[id(whole)] = whole
        return saved

    with saved_tensors_hooks(note, lambda saved: saved), _Largest() as largest:
        mixer(states.requires_grad_(), **{cache: None})
    return int(sum(each.nbytes for each in kept.values()) + 3 * largest.size) // MIXER_TOKENS


class _Largest(TorchFunctionMode):
    """Notes the bytes of the largest tensor that is made."""

    size = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = function(*args, **kwargs or {})
        if isinstance(made, Tensor) and made._base is None and made.grad_fn:
            self.size = max(self.size, made.nbytes)
        return made
