"""A trunk whose server commits to every step, and has a random share of them recomputed.

Every step is sent and kept alike, and the coin for one is tossed only after its commitment has
arrived. So until the server is bound, there is no choice for it to find out. The toss comes just
before the next update, by when the commitment is here without having been waited for.

A step that was tried more than once is checked whatever the coin says if the tries got different
replies, and then every try's replies must pass.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitward.client.checking.judge import Fault, Judge, State, Step
from splitward.client.checking.replay import MicroBatch
from splitward.errors import InputError, LinkError, SplitwardError
from splitward.model.compute import using_threads
from splitward.protections.base import WARM_UP
from splitward.schemes.split import RemoteTrunk
from splitward.terminal import plural
from splitward.wire.frames import state_digest
from splitward.wire.messages import Apply, Backward, Forward

MOST_SHARE, LEAST_SHARE = 0.03, 0.002
"""The default's range. The floor holds whatever a server does to the timings."""
TIME_SHARE = 0.07
"""Of training time, for checks. Committing takes a little more."""
MOST_DODGES = 2
_BAD_STEPS = 100

_RANDOM = secrets.SystemRandom()


@dataclass
class CheckSchedule:
    """Which share of steps to check, and the tally of one `train`."""

    fixed_share: float | None = None
    """By default the share follows the measured cost of a check."""
    steps: int = 0
    step_seconds: float = 0.0
    checks: int = 0
    check_seconds: float = 0.0
    dodges: int = 0
    """Drawn steps that the server never showed, as it had lost the job."""
    _charged_seconds: float = 0.0
    _summed_shares: float = 0.0

    def __post_init__(self) -> None:
        if self.fixed_share is not None and not 0 < self.fixed_share <= 1:
            raise InputError("the share of steps to check must be above 0, and 1 at most")

    @property
    def share(self) -> float:
        if self.fixed_share or not self.checks:
            return self.fixed_share or MOST_SHARE
        cost = (self._charged_seconds / self.checks) / (self.step_seconds / self.steps)
        return min(MOST_SHARE, max(LEAST_SHARE, TIME_SHARE / cost))

    def draw(self, step_seconds: float) -> bool:
        """Toss the coin for one step."""
        self.steps, self.step_seconds = self.steps + 1, self.step_seconds + step_seconds
        self._summed_shares += self.share
        return _RANDOM.random() < self.share

    def passed(self, fetching: float, computing: float, steps_of_bytes: float) -> None:
        """A fetch counts for no longer than steps take to move as many bytes, so that a server
        cannot make checks rarer by stalling."""
        self.checks, self.check_seconds = self.checks + 1, self.check_seconds + fetching + computing
        fair = steps_of_bytes * self.step_seconds / self.steps
        self._charged_seconds += computing + min(fetching, fair)

    def summary(self) -> str:
        done = (
            f"checked {self.checks} of {plural(self.steps, 'step')} in {self.check_seconds:.1f} s"
        )
        if self.checks >= self.steps:
            return f"{done}, and {'it' if self.steps == 1 else 'all'} passed"
        share = self._summed_shares / self.steps
        chance = f"{done}, and found no fault there. Each step's chance was {share:.1%}"
        if self.steps <= _BAD_STEPS:
            return chance
        caught = min(0.99, 1 - (1 - share) ** _BAD_STEPS)
        return (
            f"{chance}, so {_BAD_STEPS} bad steps would have been caught with probability "
            f"{caught:.0%}{' or more' * (caught == 0.99)}"
        )


# Unlike tries of one step that are kept to be checked. Each holds the step's tensors.
_MOST_TRIES = 4


class CheckFailed(SplitwardError):
    """The server did not do the work that it claimed."""

    def __init__(self, step: int, fault: str) -> None:
        super().__init__(
            f"the server failed the check of step {step}: {fault}. Do not train on it again. "
            "It keeps whatever it was sent"
        )


@dataclass
class _Applied:
    step: Step
    request: Apply
    seconds: float
    variants: list[Step]
    """The step with the replies of each abandoned try in place of the last one's."""
    drawn: bool | None = None
    """No retry tosses the coin again."""


class CheckedTrunk:
    """Checks the first step, and the others as drawn. Wrap a new job, or `load` a state first."""

    def __init__(self, trunk: RemoteTrunk, schedule: CheckSchedule, device: torch.device) -> None:
        self.remote, self.schedule = trunk, schedule
        self.judge = Judge(trunk, device)
        self.verified_steps = 0
        """The steps done at the latest drawn check. The first, which the server can foresee,
        finds mistakes early but vouches for nothing."""
        self._is_first, self._started = True, time.perf_counter()
        self._threads = torch.get_num_threads()
        """A step leaves some to a server on this machine, which has no work during a check."""
        self._step = Step()
        self._abandoned: list[Step] = []
        self._applied: _Applied | None = None
        self._commitment: str | None = None
        """To the state before `_applied`, or the present one. None at the start of a job."""

    @property
    def same_machine(self) -> bool:
        return self.remote.same_machine

    @property
    def owes_a_step(self) -> bool:
        """Whether a step was drawn, and the link broke before the server had shown it."""
        return bool(self._applied and self._applied.drawn)

    def forward(self, request: Forward, states: Tensor) -> Callable[[], Tensor]:
        wait = self.remote.forward(request, states)
        if request.mode != "train" and request.phase != WARM_UP:
            return wait
        if request.restart:
            if self._step.passes:
                unlike = [each for each in self._abandoned if _adds_to(each, self._step)]
                self._abandoned = [*unlike[:_MOST_TRIES], self._step]
            self._step, self._started = Step(), time.perf_counter()
        kept = self._step.passes[request.part] = MicroBatch(request.lengths, states.detach())

        def result() -> Tensor:
            kept.output = wait()
            return kept.output.detach()

        return result

    def backward(
        self, request: Backward, gradient: Tensor
    ) -> Callable[[], tuple[Tensor | None, float]]:
        wait, step = self.remote.backward(request, gradient), self._step
        kept = step.passes[request.part]
        kept.gradient = gradient.detach()

        def result() -> tuple[Tensor | None, float]:
            kept.returned, step.squared_norm = wait()
            return kept.returned, step.squared_norm

        return result

    def step(self, request: Apply) -> None:
        seconds = time.perf_counter() - self._started
        self._settle()
        self.remote.step(request.model_copy(update={"commit": True}))
        variants = [_variant(self._step, abandoned) for abandoned in self._abandoned]
        variants = [each for each in variants if _adds_to(each, self._step)]
        self._applied = _Applied(self._step, request, seconds, variants)
        self._step, self._abandoned = Step(), []

    def take_gradients(self) -> dict[str, Tensor]:
        self._settle()
        self._step, self._abandoned = Step(), []
        return self.remote.take_gradients()

    def state_dict(self, *, optimiser: bool = True) -> dict[str, Tensor]:
        """What is saved or exported is always the state that the server committed to."""
        self._settle()
        state = self.remote.fetch("state")
        try:
            self._require_committed(state, self._commitment)
        except Fault as fault:
            raise CheckFailed(int(state["adam.steps"]), str(fault)) from None
        return {n: v for n, v in state.items() if optimiser or not n.startswith("adam.")}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if "adam.steps" not in state:
            # The optimiser's state stays, and is part of the commitment.
            state = self.state_dict() | dict(state)
        elif self.owes_a_step:
            self._settle()
        self.remote.load_state_dict(state)
        self._applied, self._commitment = None, state_digest(state)
        self._step, self._abandoned = Step(), []

    def rejoin(self) -> bool:
        if self.remote.rejoin():
            return True
        # An honest server can crash then. A cheat would, whenever it is asked to show a step.
        if self._applied and self.owes_a_step:
            self.schedule.dodges += 1
            if self.schedule.dodges > MOST_DODGES:
                fault = f"it lost the job in {self.schedule.dodges} checks, when asked for a step"
                raise CheckFailed(self._applied.request.step + 1, fault)
        return False

    def delete(self) -> None:
        self.remote.delete()

    def _settle(self) -> None:
        """Take the commitment to the last step, and only then decide whether to check it."""
        if (applied := self._applied) is None:
            return
        commitment = self.remote.commitment()
        if applied.drawn is None:
            applied.drawn = self.schedule.draw(applied.seconds)
        try:
            if commitment is None:
                raise Fault("it gave no commitment")
            if applied.drawn or applied.variants or self._is_first:
                with using_threads(self._threads):
                    self._check(applied, commitment)
        except Fault as fault:
            raise CheckFailed(applied.request.step + 1, str(fault)) from None
        if applied.drawn:
            self.verified_steps = applied.request.step + 1
        self._applied, self._commitment, self._is_first = None, commitment, False

    def _check(self, applied: _Applied, commitment: str) -> None:
        started = time.perf_counter()
        try:
            before, after = self.remote.fetch("previous"), self.remote.fetch("state")
        except LinkError:
            raise
        except SplitwardError as error:
            raise Fault(f"it did not show its weights ({error})") from None
        fetched = time.perf_counter()
        self._require_committed(before, self._commitment)
        self._require_committed(after, commitment)
        for step in (applied.step, *applied.variants):
            self.judge.require_honest(step, applied.request, before, after)
        shown = 2 * sum(each.nbytes for each in after.values())
        moved = 4 * sum(each.states.nbytes for each in applied.step.passes.values())
        self.schedule.passed(
            fetched - started, time.perf_counter() - fetched, shown / max(1, moved)
        )

    def _require_committed(self, state: State, commitment: str | None) -> None:
        if commitment is None:
            self.judge.require_start(state)
        elif state_digest(state) != commitment:
            raise Fault("the weights that it showed are not those that it committed to")


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is not None and other is not None and torch.equal(one, other)


def _adds_to(one: Step, other: Step) -> bool:
    """Whether `one` got a reply that `other` did not."""
    return any(
        mine is not None and not _same(mine, getattr(other.passes.get(part), name, None))
        for part, each in one.passes.items()
        for name, mine in (("output", each.output), ("returned", each.returned))
    )


def _variant(step: Step, abandoned: Step) -> Step:
    """`step` with the replies that `abandoned` got to the same requests."""
    passes = {part: replace(each) for part, each in step.passes.items()}
    for part, tried in abandoned.passes.items():
        if (each := passes.get(part)) and _same(tried.states, each.states):
            if tried.output is not None:
                each.output = tried.output
            if tried.returned is not None and _same(tried.gradient, each.gradient):
                each.returned = tried.returned
    return replace(step, passes=passes)
