"""A variational bottleneck on the head's output."""

from typing import Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import softplus

from splitward.methods import Channel
from splitward.protections.additive import add_noise
from splitward.protections.base import Crossing, Protection, RunContext
from splitward.protections.layers import RESIDUAL_SCALE, FastParameter, StateStatistics, mlp
from splitward.secret import Secret
from splitward.settings import Strict

MID_WEIGHT = 0.01
"""VFLAIR-LLM's, which it applies to the divergence's mean over tokens and coordinates."""


class BottleneckOptions(Strict):
    """How a bottleneck starts, and its learning rate."""

    start: Literal["random", "identity"] = Field(
        default="random", description="identity learns far sooner, and hides nothing at first."
    )
    lr: float = Field(default=1e-3, gt=0, le=1)


class Bottleneck(nn.Module):
    """Encodes each state as a Gaussian, and decodes a sample of it."""

    def __init__(self, context: RunContext, options: BottleneckOptions) -> None:
        super().__init__()
        width, self._skips = context.checkpoint.width, options.start == "identity"
        self.statistics = StateStatistics.of(context)
        self.encoder = mlp(context, "encoder", width, width, 2 * width, silent=self._skips)
        self.decoder = mlp(context, "decoder", width, width, width, silent=self._skips)
        self.noisiness = FastParameter(context, -5.0, width)
        self.gain = FastParameter(context, 0.0, width)

    def forward(self, states: Tensor, crossing: Crossing, secret: Secret) -> tuple[Tensor, Tensor]:
        """The new states, and each token's divergence from a standard Gaussian, in nats."""
        standard = self.statistics.standardise(states, crossing)
        mean, raw = self.encoder(standard).float().chunk(2, 1)
        mean = self.gain().exp() * self._joined(standard, mean)
        deviation = softplus(raw + self.noisiness()) + 1e-6
        code = add_noise(mean, deviation, secret.gaussian(*mean.shape, device=mean.device))
        decoded = self._joined(code, self.decoder(code.to(states.dtype))) * self.statistics.spread
        divergence = (mean.square() + deviation.square() - 2 * deviation.log() - 1).sum(1) / 2
        return (self.statistics.centre(crossing) + decoded).to(states.dtype), divergence

    def _joined(self, entering: Tensor, learned: Tensor) -> Tensor:
        return entering + RESIDUAL_SCALE * learned if self._skips else learned


class Mid(Protection):
    """MID: mutual information regularisation, through a variational bottleneck."""

    name = "mid"
    summary = (
        "Passes the head's output through a noisy learned bottleneck, and penalises the "
        "information that gets through."
    )
    source = "Zou et al., Mutual information regularization for VFL, arXiv:2301.01142"
    departures = (
        "Encoder and decoder have one hidden layer each, and work on states standardised by the "
        "public head's statistics.",
    )
    covers = alters = frozenset({Channel.FORWARD})
    utility = "degrading"
    changes_model = True
    ladder = ("", "weight=0.5")

    class Options(BottleneckOptions):
        weight: float = Field(
            default=MID_WEIGHT,
            ge=0,
            le=1e4,
            description="Of the divergence, averaged over coordinates.",
        )

    options: Options

    def __init__(self, options: Strict, context: RunContext) -> None:
        super().__init__(options, context)
        self.bottleneck, self.learning_rate = Bottleneck(context, self.options), self.options.lr

    def outgoing(self, states: Tensor, crossing: Crossing) -> Tensor:
        sent, divergence = self.bottleneck.forward(states, crossing, self.secret_for(crossing))
        crossing.penalties.append(self.options.weight * divergence.mean() / states.shape[1])
        return sent
