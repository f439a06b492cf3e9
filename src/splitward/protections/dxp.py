"""Metric differential privacy for each token."""

from collections.abc import Sequence

import torch
from pydantic import Field
from scipy.special import gammaincinv
from torch import Tensor
from torch.nn.functional import normalize

from splitward.methods import Channel
from splitward.model.skeleton import Skeleton
from splitward.protections.base import Crossing, Guarantee, Protection, RunContext
from splitward.protections.mixins import TokenMixin
from splitward.settings import Strict

_TOKENS_AT_ONCE = 256
# A delta, for the tokens that a sampler of finite precision makes too seldom or never.
_ROUNDING = 1e-5


class Dxp(TokenMixin, Protection):
    """Token replacement under metric differential privacy in the embedding space."""

    name = "dxp"
    summary = (
        "Moves each token's embedding about 1/eps in a random direction, and gives the head the "
        "token nearest to where it lands. The labels stay true."
    )
    source = "Feyisetan et al., arXiv:1910.08902, with eps as in BiSR, arXiv:2409.00960"
    departures = (
        "Each token has a distance of its own and snaps to the nearest entry. BiSR's code shares "
        "one distance over the batch and snaps by dot product.",
    )
    covers = alters = frozenset({Channel.FORWARD})
    utility = "degrading"
    ladder = ("eps=0.08", "eps=0.05", "eps=0.03")

    class Options(Strict):
        eps: float = Field(
            default=0.06, ge=1e-6, le=1e3, description="The usual epsilon, over the model's width."
        )

    options: Options

    def __init__(self, options: Strict, context: RunContext) -> None:
        super().__init__(options, context)
        skeleton = Skeleton(context.checkpoint)
        given = skeleton.model.get_input_embeddings()
        path = next(path for path, each in skeleton.model.named_modules() if each is given)
        table = skeleton.weight(f"{path}.weight", context.compute)
        self._table = table.detach()[: len(context.checkpoint.tokenizer)]
        self._norms = torch.linalg.vector_norm(self._table, dim=1, dtype=torch.float32)

    def guarantees(self, sends: int) -> Sequence[Guarantee]:
        diameter = 2 * float(self._norms.max())
        epsilon = sends * self.options.eps * self._table.shape[1] * diameter
        unit = "one token, in its training record's own messages"
        return [Guarantee(epsilon, _ROUNDING, unit, Channel.FORWARD)]

    def displacement(self, tokens: int, crossing: Crossing) -> Tensor:
        """[tokens, width], with density proportional to exp(-eps * width * its length)."""
        width, secret = self._table.shape[1], self.secret_for(crossing)
        quantiles = secret.derive("distance").uniform(tokens, 1).numpy()
        distance = torch.from_numpy(gammaincinv(width, quantiles)) / (self.options.eps * width)
        return distance.float() * normalize(secret.derive("direction").normal(tokens, width))

    def tokens(self, ids: Tensor, crossing: Crossing) -> Tensor:
        moved = self._table[ids] + self.displacement(len(ids), crossing).to(ids.device)
        return torch.cat(
            [
                (some @ self._table.T - self._norms.square() / 2).argmax(1)
                for some in moved.to(self._table.dtype).split(_TOKENS_AT_ONCE)
            ]
        )
