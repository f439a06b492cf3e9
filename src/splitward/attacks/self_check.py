"""Whether an attack that found no foothold has shown anything.

A secret map can leave every token readable to whoever finds a way in. So the attacker runs the
protection itself with a fresh secret, where it knows the text. It names tokens once with pairs from
that very run, and once with only what it could rehearse beforehand. If pairs help, the text is
still in the traffic, and a failure to read it is no evidence of safety.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from splitward.attacks.rehearsal import as_example, own_ends, random_tokens, vocabulary
from splitward.attacks.solvers.translation import Reading, Translator
from splitward.attacks.view import ServerView
from splitward.data.batches import pack
from splitward.methods import Channel
from splitward.model.attention import Packed
from splitward.model.slices import Slice
from splitward.protections.base import Crossing, Protection
from splitward.protections.mixins import LossMixin, WarmUpMixin
from splitward.protections.stack import ProtectionSpecs

_KINDS, _TOKENS, _ROW_TOKENS = 16, 512, 128
_MARGIN = 0.1
"""About four standard errors of a difference between two shares of 512."""


def learns(protection: type[Protection]) -> bool:
    """Whether training changes what it does, so that a short rehearsal is unlike the real run."""
    trained = protection.changes_model or protection.trains_head
    return trained or issubclass(protection, WarmUpMixin | LossMixin)


def doubt_after_rehearsal(view: ServerView, channel: Channel, rehearsed: ProtectionSpecs) -> str:
    """Say why a failure on this channel shows nothing, or give "" if it does show something.

    `rehearsed` are those of the run's protections that the attack allows for without any pairs.
    """
    rows, kinds, usable = _rehearse(view, channel, view.protections, attempt=2)
    with_pairs = _share(_fitted(rows, kinds, usable)[1], kinds, usable)
    if with_pairs < 1 / _KINDS + _MARGIN:
        return ""
    found = f"in a rehearsal, known pairs named {with_pairs:.0%} of tokens among {_KINDS}"
    if any(learns(each.method) for each in view.protections):
        return f"it found no foothold, though {found}"
    stranger, _ = _fitted(*_rehearse(view, channel, rehearsed, attempt=1))
    without = _share(stranger(rows), kinds, usable)
    if with_pairs < without + _MARGIN:
        return ""
    return f"it found no foothold, though {found}, against {without:.0%} without them"


def _fitted(rows: Tensor, kinds: Tensor, usable: Tensor) -> tuple[Translator, Tensor]:
    translator = Translator(rows, usable)
    targets = one_hot(kinds, _KINDS).float()
    return translator, translator.fit(targets, Reading(kinds, usable.float()), given=usable)


def _share(scores: Tensor, kinds: Tensor, usable: Tensor) -> float:
    return float((scores.argmax(1) == kinds)[usable].float().mean())


def _rehearse(
    view: ServerView, channel: Channel, specs: ProtectionSpecs, attempt: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One message of a few kinds of token: its rows, each one's kind, and which rows count."""
    knowledge, ends = view.knowledge, own_ends(view, specs, attempt)
    device, length = knowledge.compute.device, min(_ROW_TOKENS, knowledge.checkpoint.max_positions)
    generator = torch.Generator().manual_seed(attempt)
    kinds = torch.randint(_KINDS, (_TOKENS // length, length), generator=generator)
    drawn = random_tokens(vocabulary(view.public_head), 8 * _KINDS, knowledge.seed).tolist()
    tokens = torch.tensor(list(dict.fromkeys(drawn))[:_KINDS])
    batch = pack(list(map(as_example, tokens[kinds].tolist())), device)
    crossing, layout = Crossing("train", "train", 0, 0, batch, batch.lengths), Packed(batch.lengths)
    with torch.no_grad():
        rows = ends.outgoing(crossing, batch.ids, layout).float()
        entry = ends.protections.trunk_entry()
        rows = rows if entry is None else rows @ entry
    if channel == Channel.BACKWARD:
        _, blocks, _ = view.cut.ranges(knowledge.checkpoint.blocks)
        returned = Slice(knowledge.checkpoint, blocks, knowledge.compute)(rows, layout).detach()
        with torch.enable_grad():
            rows = ends.learn(crossing, returned, len(batch.labels))[1].float().roll(1, 0)
    return rows, kinds.flatten().to(device), layout.positions.to(device) > 0
