"""Attacks on GELO's mixed rows: blind source separation, and a search of their span.

Mixing hides which row is which, but not the space that the rows span.
"""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import ClassVar

import torch
from pydantic import Field
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import pad

from splitward.attacks.base import NO_GUESS, Attack, Guess, NotApplicable
from splitward.attacks.rehearsal import (
    head_states,
    known_opening,
    openers,
    rough_copy,
    template,
    vocabulary,
)
from splitward.attacks.schemes.offload import LayerInput, OffloadPass, OffloadSequence, OffloadView
from splitward.attacks.schemes.spanning import SpanMetric, SpanSearch, TokenRows
from splitward.attacks.sequences import ObservedSequence, sample_evenly
from splitward.attacks.solvers.budget import check_budget
from splitward.attacks.solvers.linear import damped
from splitward.attacks.view import ServerView
from splitward.methods import Channel
from splitward.protections.stack import ProtectionSpecs
from splitward.schemes.offload.messages import Product
from splitward.schemes.offload.slices import product_shape
from splitward.settings import Strict

_QUICK_ROWS = 1024
_FIRST_CANDIDATES = 64
_FREQUENT = 6144
"""Tokenizers give the lowest ids to the commonest tokens."""


class MixtureAttack(Attack):
    """An attack on mixed rows, which reads a whole micro-batch at a time."""

    channel = Channel.FORWARD
    schemes = frozenset({"offload"})
    undoes = frozenset({"gelo"})
    view: OffloadView
    most_sequences = 6
    """Counts micro-batches."""

    @abstractmethod
    def unmix(self, passes: Sequence[OffloadPass]) -> list[Guess]:
        """What it reads of one micro-batch, in one guess or more, of any lengths."""

    def sample(self, sequences: Sequence[ObservedSequence]) -> Sequence[ObservedSequence]:
        batches = _by_batch(sequences)
        quick = [batch for batch in batches if batch[0].passes[0].rows <= _QUICK_ROWS] or batches
        firsts = sample_evenly([batch[0] for batch in quick], self.most_sequences)
        return [each for batch in quick if batch[0] in firsts for each in batch]

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        if not self.view.is_mixed:
            raise NotApplicable("its rows are shares, not mixtures")
        knowledge = view.knowledge
        self.lexicon = knowledge.fitted(
            ("lexicon", self.first),
            lambda: TokenRows.fit(self.rough_tap(self.first), knowledge.seed),
        )

    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        guesses: dict[ObservedSequence, Guess] = {}
        for batch in _by_batch(sequences):
            check_budget()
            found = self.unmix(batch[0].passes)
            for each in batch:
                # Equal records have the same rows, and so are read as one.
                guesses[each] = _to_length(found[each.row % len(found)], each.length)
        return [guesses[each] for each in sequences]

    @property
    def first(self) -> Product:
        """The first product that the server makes, whose rows are most like their tokens."""
        return self.view.first_block[0]

    @cached_property
    def widest(self) -> Product:
        view = self.view
        return max(view.first_block, key=lambda each: product_shape(view.skeleton, each)[1])

    def tap(self, product: Product) -> LayerInput:
        knowledge = self.view.knowledge
        return knowledge.fitted(
            ("tap", product), lambda: LayerInput(knowledge.checkpoint, product, knowledge.compute)
        )

    def rough_tap(self, product: Product) -> LayerInput:
        """The tap in 8 bits, where that is quicker and close. It serves to shortlist."""
        knowledge, exact = self.view.knowledge, self.tap(product)
        make = partial(LayerInput, knowledge.checkpoint, product, knowledge.compute)
        return knowledge.fitted(("rough tap", product), lambda: rough_copy(exact, make)) or exact

    def mixed(self, crossed: OffloadPass, product: Product) -> Tensor:
        return self.view.rows(crossed, (product, False))


def _by_batch(sequences: Sequence[ObservedSequence]) -> list[list[OffloadSequence]]:
    batches: dict[OffloadPass, list[OffloadSequence]] = {}
    for sequence in sequences:
        assert isinstance(sequence, OffloadSequence)
        batches.setdefault(sequence.passes[0], []).append(sequence)
    return list(batches.values())


def _to_length(guess: Guess, length: int) -> Guess:
    spare = (0, length - len(guess.ids))
    confidence = None if guess.confidence is None else pad(guess.confidence.cpu(), spare)
    return Guess(pad(guess.ids.to("cpu", torch.long), spare, value=NO_GUESS), confidence)


def independent_rows(mixed: Tensor, iterations: int, seed: int) -> Tensor:
    """FastICA's estimate of the rows behind `mixed`, each of unknown sign and scale."""
    # Every audit imports this module, and scikit-learn takes long to import.
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    centred = (mixed - mixed.mean(1, keepdim=True)).double().cpu()
    _, strengths, white = torch.linalg.svd(centred, full_matrices=False)
    # Equal rows, and anchors that were taken out, leave directions with nothing in them.
    white = white[strengths > 1e-5 * strengths[0]] * mixed.shape[1] ** 0.5
    solver = FastICA(whiten=False, max_iter=iterations, random_state=seed)
    # Each round alternates between NumPy's BLAS and SciPy's, whose idle threads fight for cores.
    with (
        threadpool_limits(1, "blas"),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        return torch.from_numpy(solver.fit_transform(white.T.float().numpy()).T).to(mixed)


def without_anchors(mixed: Tensor, anchors: Tensor) -> Tensor:
    """Estimate by ridge regression how the known rows were mixed in, and subtract them."""
    known = anchors.double()
    weights = torch.linalg.solve(damped(known @ known.T, 1e-9), known @ mixed.double().T)
    result: Tensor = mixed - (weights.T @ known).to(mixed)
    return result


class Ica(MixtureAttack):
    """Blind source separation of the rows, as GELO's paper tries."""

    name = "ica"
    summary = (
        "Unmixes a batch's rows by FastICA, and names the closest token for each, in no order."
    )
    source = "Belikov and Fedotov, Good-Enough LLM Obfuscation (arXiv:2603.05035)"
    departures: ClassVar[tuple[str, ...]] = (
        "The paper stops at the rows' cosines. Naming their tokens is added, to score it as text.",
        "JADE and joint diagonalisation, which the paper also tries, are left out.",
    )

    class Options(Strict):
        iterations: int = Field(default=100, ge=1, le=10_000)

    options: Options

    def unmix(self, passes: Sequence[OffloadPass]) -> list[Guess]:
        mixed = self.unknown(self.mixed(passes[0], self.first))
        rows = independent_rows(mixed, self.options.iterations, self.view.knowledge.seed)
        cosines, ids = self.lexicon.nearest(rows)
        order = cosines.argsort(descending=True)
        return [Guess(ids[order], cosines[order].clamp(0, 1))]

    def unknown(self, mixed: Tensor) -> Tensor:
        return mixed


class Anchors(Ica):
    """Blind source separation, after the rows that are known have been taken out."""

    name = "anchors"
    summary = "Subtracts the rows of the opening that records share, and unmixes the rest by ICA."
    assumes = ("how the records begin: the model's template, and any `opening` given",)
    departures = (
        *Ica.departures,
        "The paper is handed some true rows. Here they are computed with the public model.",
    )

    class Options(Ica.Options):
        opening: str = ""
        """Text that every prompt begins with."""

    options: Options

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        tap = self.tap(self.first)
        if not (known := known_opening(tap.checkpoint, self.options.opening)):
            raise NotApplicable("records have no known opening; give one as anchors:opening=TEXT")
        self._anchors = head_states(tap, torch.tensor([known]))[0].float()

    def unknown(self, mixed: Tensor) -> Tensor:
        return without_anchors(mixed, self._anchors)


class SpanAttack(MixtureAttack):
    """Reads records in order, by which next token's row lies in the mixture's span."""

    name = "span"
    summary = (
        "Shortlists the tokens in a mixed batch, then puts them in order: the right next token is "
        "the one whose state lies in the span of the mixed rows."
    )

    class Options(Strict):
        records: int = Field(default=8, ge=1)
        """The most that are read of one micro-batch."""

    options: Options

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return any(spec.method.name in cls.undoes for spec in protections)

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        knowledge, tap = view.knowledge, self.rough_tap(self.first)
        # A sequence's first state is unlike the rest, so first tokens have a table of their own.
        alone = torch.arange(vocabulary(tap))[:, None]
        self._opening = knowledge.fitted(
            ("opening lexicon", self.first),
            lambda: TokenRows(head_states(tap, alone)[:, 0], self.lexicon.whiten),
        )
        # The wider the rows, the more of them it takes to span everything.
        self._tap, self._rough = self.tap(self.widest), self.rough_tap(self.widest)
        self._gauge = knowledge.fitted(
            ("gauge", self.widest), lambda: SpanMetric.fit(self._rough, knowledge.seed)
        )

    @torch.no_grad()
    def unmix(self, passes: Sequence[OffloadPass]) -> list[Guess]:
        whole = [each for each in passes if (self.widest, False) in each.frames] or passes
        longest = min(whole[0].rows + len(whole), self._tap.checkpoint.max_positions)
        reading = SpanSearch(
            self._tap,
            self._rough,
            self._gauge,
            min(whole[0].within.sequences, self.options.records),
            longest,
        )
        for crossed in whole:
            narrow, is_first = self.mixed(crossed, self.first), crossed is whole[0]
            firsts = openers(self._tap)
            if is_first:
                likeliest = self._opening.ranked(narrow, exact=True)[:_FIRST_CANDIDATES]
                firsts = torch.cat([firsts, likeliest])
            stages = _stages(self.lexicon.ranked(narrow), crossed.rows, template(self._tap))
            # After its prompt, a generated sequence gains one token a pass.
            rounds = longest if is_first else 1
            reading.read(self.mixed(crossed, self.widest), firsts.unique(), stages, rounds)
        return [
            Guess(torch.tensor(ids), (1 - 4 * torch.tensor(misfits)).clamp(0, 1))
            for ids, misfits in reading.best()
        ]


def _stages(ranked: Tensor, rows: int, known: Tensor) -> list[Tensor]:
    """Most tokens of a batch rank within half its count of rows, and pieces of names far lower.

    One token that no stage holds ends a sequence. So the template's go first, and the last stage
    has the frequent ones, whose rows context moves most.
    """
    ranked = torch.cat([known.unique(), ranked[~torch.isin(ranked, known)]])
    ends = [max(96, rows // 3), max(320, rows), max(1024, 2 * rows), max(3072, 4 * rows)]
    *stages, rest = ranked.tensor_split(ends)
    return [stage for stage in (*stages, rest[rest < _FREQUENT]) if len(stage)]
