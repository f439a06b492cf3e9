"""A trained run, loaded to answer: prompts as it was trained, in batches, through broken links."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from splitward.client.connecting import Backoff, connections, protections_for
from splitward.client.consent import Remote, require_consent_to_answer
from splitward.client.history import recording
from splitward.client.memory import choose_stream, fit_stream, require_room_to_read
from splitward.client.run_folder import RunFolder
from splitward.data.encoding import encode, encode_prompt, stop_ids
from splitward.data.example import Example
from splitward.data.records import Record, Rewrite
from splitward.errors import InputError, LinkError, SplitwardError
from splitward.protections.stack import Plugins, Stack, parse_protections
from splitward.report.statement import Command
from splitward.schemes.opening import open_session, scheme_of
from splitward.secret import digest
from splitward.settings import DtypeChoice, Sampling
from splitward.training.generation import Sampler
from splitward.training.message_log import MessageLog
from splitward.training.session import Session
from splitward.wire.connection import Connection

T = TypeVar("T")

# The most prompts and tokens in a batch. A server's caches take 32,768 tokens by default.
_ON_A_CPU, _ON_A_GPU = (128, 16384), (128, 32768)
# A CPU gains from more rows too, but main memory is shared. Past these, the caches must stay small.
_LEAST_ROWS, _SMALL_CACHES = 32, 2**31
_CONTEXT, _WORTH_FOLDING = 8, 4


@dataclass(frozen=True)
class Prompt(Example):
    """A prompt's tokens as they are sent, and the function that undoes rewriting in its answer."""

    restore: Rewrite = field(default=str, compare=False)


@dataclass(frozen=True)
class Answer:
    """The text of one answer, and whether it ran into the limit on its length."""

    text: str
    cut_short: bool


class Answerer:
    """A model that answers as a run was trained to. It sends nothing until it is `connected`."""

    def __init__(
        self,
        folder: RunFolder,
        session: Session,
        weights: Mapping[str, Tensor],
        remote: Remote,
        rewriter: Stack | None = None,
    ) -> None:
        """With no `weights` it is untuned. `rewriter` stands in for the session's, on text."""
        self.folder, self.run, self.session, self.remote = folder, folder.run(), session, remote
        self.rewriter = session.protections if rewriter is None else rewriter
        self.tokenizer, self._weights = session.checkpoint.tokenizer, weights
        self._stops, self._job = stop_ids(self.tokenizer), secrets.token_hex(16)
        self._patience, self._joined = Backoff(remote.retry_seconds), False
        self._opened: list[Connection] = []
        self._folds = False
        self._message_log: MessageLog | None = None
        if weights:  # At once, since a protection may have learned how to rewrite a prompt.
            session.load_state_dict(weights, trunk=False)

    @property
    def longest_prompt(self) -> int:
        """The most tokens that the model, and any padding, have room for."""
        room, shape = self.session.checkpoint.max_positions - 1, self.session.protections.shape
        return min(room, shape.tokens) if shape else room

    def encode(self, record: Record, *, any_length: bool = False) -> Prompt:
        """Rewrite and tokenise a record that ends where its answer begins."""
        rewritten, restore = self.rewriter.rewrite_prompt(record)
        prompt = encode_prompt(rewritten, self.tokenizer, plain=bool(self.run.plain))
        if len(prompt) > self.longest_prompt and not any_length:
            raise InputError(
                f"the prompt leaves no room: it has {len(prompt):,} tokens, and this model and "
                f"its protections take {self.longest_prompt:,}"
            )
        return Prompt(prompt.ids, prompt.parts, prompt.trained, restore)

    def make_room(
        self,
        prompts: Sequence[Example],
        sampling: Sampling,
        batch_size: int | None = None,
        examples: Sequence[Example] = (),
    ) -> None:
        """Fit a streamed model to these prompts, and to `examples` whose loss is wanted."""
        session, (rows, most) = self.session, self._batch_limits
        sizes = sorted(self._answer_tokens(each, sampling.max_new_tokens) for each in prompts)
        tokens = sizes[-1], max(sizes[-1], min(most, sum(sizes[-(batch_size or rows) :])))
        fit_stream(session, [*prompts, *examples], trains=False, answer_tokens=tokens)

    def fold_if_worth_it(self, prompts: Sequence[Example], sampling: Sampling) -> None:
        """Have the adapters folded in, if these prompts repay it.

        That copies every matrix, so it is not for a model whose frozen weights another shares.
        """
        tokens = sum(map(len, prompts)) + len(prompts) * sampling.max_new_tokens
        self._folds = tokens >= _WORTH_FOLDING * self.session.checkpoint.width

    @contextmanager
    def connected(self, command: Command) -> Iterator[None]:
        """Hold the connections."""
        session, remote = self.session, self.remote
        with ExitStack() as stack:
            self._opened = stack.enter_context(connections(remote, session))
            stack.enter_context(recording(self.folder, command, remote, session, self._opened))
            if len(remote.server) == 1:
                use = digest(command, bool(self._weights))
                self._message_log = MessageLog(self.folder.path, self.run.job, use=use)
                stack.enter_context(closing(self._message_log))
            try:
                yield
                if self._message_log:
                    self._message_log.answered(use)
            finally:
                with suppress(SplitwardError):
                    session.close()

    def stream(self, prompt: Prompt, sampling: Sampling) -> Iterator[str]:
        """Yield one answer in pieces, as they become certain."""
        text = shown = ""
        unsure = max(map(len, sampling.stop), default=1) - 1
        for _, ids in self._tokens([prompt], sampling, 0):
            text = self._decode(prompt, ids)
            # A token can end inside a character, and a stand-in is restored only once it is whole.
            if not text.endswith("\N{REPLACEMENT CHARACTER}") and not self.rewriter.rewrites:
                sure = _before_stop(text, sampling.stop)[: max(len(shown), len(text) - unsure)]
                yield sure[len(shown) :]
                shown = sure
        yield _before_stop(prompt.restore(text), sampling.stop)[len(shown) :]

    def answer_all(
        self, prompts: Sequence[Prompt], sampling: Sampling, batch_size: int | None, done: int = 0
    ) -> Iterator[list[Answer]]:
        """Yield the answers after the first `done`, a batch at a time.

        A batch that was begun goes again whole, since its noise follows from all of its prompts.
        """
        for batch in self._batches(prompts, sampling.max_new_tokens, batch_size):
            if batch.stop <= done:
                continue
            some, answers = prompts[batch.start : batch.stop], []
            found = dict(self._tokens(some, sampling, batch.start))
            for row, prompt in enumerate(some):
                text = prompt.restore(self._decode(prompt, ids := found.get(row, [])))
                room = self.session.checkpoint.max_positions - len(prompt)
                kept = _before_stop(text, sampling.stop)
                full = len(ids) == min(room, sampling.max_new_tokens)
                answers.append(Answer(kept, full and kept == text))
            yield answers[max(0, done - batch.start) :]

    def summed_losses(self, examples: Sequence[Example]) -> list[float]:
        """Give each example's loss, summed over its trained tokens."""
        return list(self._retrying(lambda: self.session.summed_losses(examples)))

    def _batches(
        self, prompts: Sequence[Example], new_tokens: int, size: int | None
    ) -> Iterator[range]:
        if size is not None and size < 1:
            raise InputError("--batch-size must be at least 1")
        (rows, most), start, tokens = self._batch_limits, 0, 0
        if stream := self.session.stream:
            most = min(most, stream.allowance.answer_tokens or most)
            size = min(size or rows, stream.allowance.logit_rows or rows)
        checkpoint, compute = self.session.checkpoint, self.session.compute
        each_token = 2 * checkpoint.blocks * checkpoint.width * compute.dtype.itemsize
        few = most if size or compute.is_accelerator else min(most, _SMALL_CACHES // each_token)
        for index, prompt in enumerate(prompts):
            longest = self._answer_tokens(prompt, new_tokens)
            room = most if index - start < _LEAST_ROWS else few
            if index > start and (index - start == (size or rows) or tokens + longest > room):
                yield range(start, index)
                start, tokens = index, 0
            tokens += longest
        yield range(start, len(prompts))

    @property
    def _batch_limits(self) -> tuple[int, int]:
        return _ON_A_GPU if self.session.compute.is_accelerator else _ON_A_CPU

    def _answer_tokens(self, prompt: Example, new_tokens: int) -> int:
        # Under padding, the size of a batch must not show how long its prompts are.
        shape = self.session.protections.shape
        longest = (shape.tokens if shape else len(prompt)) + new_tokens
        return min(longest, self.session.checkpoint.max_positions)

    def _tokens(
        self, prompts: Sequence[Example], sampling: Sampling, first: int
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield a prompt's index and its answer so far, for each new token."""
        sampler, limit = Sampler(sampling, first), sampling.max_new_tokens
        # A stop string may lie in a stand-in, or in what that stands for.
        stops = () if self.rewriter.rewrites else sampling.stop

        def attempt() -> Iterator[tuple[int, list[int]]]:
            answers: list[list[int]] = [[] for _ in prompts]
            ended: set[int] = set()
            for row, token in self.session.generate(
                prompts, self._stops, limit, sampler=sampler, ended=ended, call=first
            ):
                answers[row].append(token)
                if any(stop in self._decode(prompts[row], answers[row]) for stop in stops):
                    ended.add(row)
                yield row, answers[row]

        return self._retrying(attempt)

    def _retrying(self, attempt: Callable[[], Iterable[T]]) -> Iterator[T]:
        """After a break the same items are made again, and those already given are passed over."""
        given = 0
        while True:
            try:
                if not self._joined:
                    self._join()
                for item in islice(attempt(), given, None):
                    given += 1
                    self._patience.progressed()
                    yield item
                return
            except LinkError as error:
                self._joined = False
                self._patience.wait(error)

    def _join(self) -> None:
        session, log = self.session, self._message_log
        session.connect(*self._opened, job=self._job, message_log=log)
        self._patience.connected()
        if self._weights:
            session.load_state_dict(self._weights)
        if self._folds:
            session.fold_adapters()
        self._joined = True

    def _decode(self, prompt: Example, ids: Sequence[int]) -> str:
        return self._continuation(prompt.ids, ids).removeprefix(self._template_space)

    def _continuation(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """Decoded after what precedes them, or a tokenizer may drop their leading space."""
        start, whole = (
            str(self.tokenizer.decode(list(each), clean_up_tokenization_spaces=False))
            for each in (before[-_CONTEXT:], (*before[-_CONTEXT:], *ids))
        )
        return whole[len(start) :]

    @cached_property
    def _template_space(self) -> str:
        """The end of a template such as "Assistant: ", which an answer's first token takes in."""
        if self.run.plain:
            return ""
        prompt = encode_prompt("a", self.tokenizer)
        whole = encode([Record.pair("a", "a")], self.tokenizer, len(prompt) + 64).examples[0]
        answer = self._continuation(prompt.ids, whole.ids[len(prompt) :])
        return answer[: len(answer) - len(answer.lstrip())]


def load_run(
    run: Path | str,
    remote: Remote,
    protect: str | None,
    plugins: Plugins,
    model: Path | str | None,
    device: str,
    dtype: DtypeChoice | None,
    memory: float | None = None,
) -> Answerer:
    """Load a run's trained model. The arguments are those of `generate`."""
    require_consent_to_answer(remote)
    folder = RunFolder(run)
    stored, state = folder.run(), folder.trained()
    checkpoint = folder.base_model(model)
    specs = protections_for(stored.protect, remote, plugins)
    if protect:
        if scheme_of(added := parse_protections(protect, plugins)).trains:
            raise InputError(
                f"{protect} must be chosen in `train`; here --protect is for inference"
            )
        specs = (*specs, *added)
    changes = {"device": device, "dtype": dtype or stored.settings.dtype}
    settings = stored.settings.model_copy(update=changes)
    stream = choose_stream(checkpoint, settings, specs, remote, memory, folder.path, trains=False)
    session = open_session(checkpoint, settings, stored.cut, specs, folder.secret(), stream=stream)
    require_room_to_read(session)
    # The server has no use for the optimiser's state, which is two thirds of the upload.
    weights = {name: value for name, value in state.items() if not name.startswith("trunk/adam.")}
    return Answerer(folder, session, weights, remote)


def _before_stop(text: str, stops: Iterable[str]) -> str:
    return text[: min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)]
