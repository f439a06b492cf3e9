"""Answer a prompt, or a file of them, with a trained run: at home or through the same split."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any

from splitward.client.answering import Answerer, Prompt, load_run
from splitward.client.consent import Remote
from splitward.data.reading import read_prompts
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.files import lock_file, make_dir, open_private, write_private
from splitward.protections.stack import Plugins
from splitward.secret import digest
from splitward.settings import DtypeChoice, Sampling, parse_as
from splitward.terminal import plural

log = logging.getLogger(__name__)

_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".gz")


def generate(
    run: Path | str,
    prompt: str,
    *,
    remote: Remote = Remote(),
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: Iterable[str] = (),
    system: str | None = None,
    protect: str | None = None,
    plugins: Plugins = (),
    model: Path | str | None = None,
    device: str = "auto",
    dtype: DtypeChoice | None = None,
    memory: float | None = None,
) -> Iterator[str]:
    """Answer a prompt with a trained run, at home or through the same split.

    Args:
        run: The folder that `train` wrote.
        prompt: The user's message. It is put as the run's records were: in their templates and
            after their system message, or as it is if they were plain text.
        remote: The servers, and the grounds for using them. A plan covers no prompt.
        max_new_tokens: The longest answer.
        temperature: 0 always takes the likeliest token.
        top_p: As in `Sampling`.
        top_k: As in `Sampling`.
        repetition_penalty: As in `Sampling`.
        seed: Fixes the draws.
        stop: Texts that end the answer, and are left out of it.
        system: A system message in place of the run's.
        protect: The SPEC of a scheme for inference, to add to the run's own protections.
        plugins: The classes that were passed to `train`, if any, or that `protect` names.
        model: Where the run's base model is now, if it has moved.
        device: A PyTorch device. "auto" is CUDA if present.
        dtype: By default the run's.
        memory: At home, the most GiB of memory that the process may take.

    Returns:
        The answer in pieces, as they come. If a protection rewrites text, it comes whole.

    Raises:
        InputError: If the run is damaged or has no checkpoint, the model is another, or a server
            could read the prompt and `remote` gives no grounds for that.
        SplitwardError: While it is iterated, if a server stays out of reach.

    Example:
        >>> print("".join(splitward.generate("run", "When is the clinic open?")))
    """
    asked = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
    asked |= {"top_k": top_k, "repetition_penalty": repetition_penalty}
    stops = [stop] if isinstance(stop, str) else list(stop)
    sampling = parse_as(Sampling, {**asked, "seed": seed, "stop": stops}, "generate")
    if not prompt.strip():
        raise InputError("the prompt is empty")
    answerer = load_run(run, remote, protect, plugins, model, device, dtype, memory)
    columns = answerer.run.columns.overridden_by(Columns(system=system))
    example = answerer.encode(columns.prompt_record(prompt))
    answerer.make_room([example], sampling)

    def pieces() -> Iterator[str]:
        with answerer.connected("generate"):
            yield from answerer.stream(example, sampling)

    return pieces()


def generate_file(
    run: Path | str,
    data: Path | str,
    out: Path | str,
    *,
    remote: Remote = Remote(),
    sampling: Sampling = Sampling(),
    columns: Columns = Columns(),
    batch_size: int | None = None,
    protect: str | None = None,
    plugins: Plugins = (),
    model: Path | str | None = None,
    device: str = "auto",
    dtype: DtypeChoice | None = None,
    memory: float | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> int:
    """Answer every record of a file, in batches. The same call again goes on where it stopped.

    Args:
        run: The folder that `train` wrote.
        data: A file of records, in any format that `train` reads. It needs no responses.
        out: An owner-only JSON Lines file to write: each record in order, with an added "answer".
            A record's own "answer" is kept as "original_answer".
        remote: The servers, and the grounds for using them. A plan covers no prompt.
        sampling: How tokens are chosen, and where an answer ends.
        columns: Where the prompts are, if not as in the run's own file.
        batch_size: The most prompts at once. By default 32 to 128, as memory allows.
        protect: The SPEC of a scheme for inference, to add to the run's own protections.
        plugins: The classes that were passed to `train`, if any, or that `protect` names.
        model: Where the run's base model is now, if it has moved.
        device: A PyTorch device. "auto" is CUDA if present.
        dtype: By default the run's.
        memory: At home, the most GiB of memory that the process may take.
        progress: Called after each batch, with the records answered and their total.

    Returns:
        How many records `out` now holds.

    Raises:
        InputError: As `generate` does; if a prompt is too long, before any is answered; or if
            `out` holds anything but earlier answers of this call.
        SplitwardError: If a server stays out of reach.

    Example:
        >>> splitward.generate_file("run", "questions.csv", "answers.jsonl")
        100
    """
    out = Path(out)
    if out.suffix.lower() in _OTHER_FORMATS or (out.exists() and not out.is_file()):
        raise InputError(f"{out}: answers are written as JSON Lines, so name a .jsonl file")
    answerer = load_run(run, remote, protect, plugins, model, device, dtype, memory)
    columns = answerer.run.columns.overridden_by(columns)
    openings, prompts = zip(*_prompts(answerer, data, columns), strict=True)
    answerer.make_room(prompts, sampling, batch_size)
    answerer.fold_if_worth_it(prompts, sampling)
    options = sampling.model_dump_json(), columns.model_dump_json(), str(protect)
    origin = digest(answerer.run.job, answerer.session.step, *options).hex()
    make_dir(out.parent)
    with lock_file(out.with_name(f".{out.name}.lock"), out):
        if done := _resume(out, openings, origin):
            log.info("%s has %d of %s already", out, done, plural(len(prompts), "answer"))
        if done < len(prompts):
            with answerer.connected("generate"), open_private(out, "ab") as file:
                for batch in answerer.answer_all(prompts, sampling, batch_size, done):
                    for answer in batch:
                        file.write(openings[done] + _as_json(answer.text) + b"}\n")
                        done += 1
                    file.flush()
                    os.fsync(file.fileno())
                    progress(done, len(prompts))
    return done


def _prompts(
    answerer: Answerer, data: Path | str, columns: Columns
) -> Iterator[tuple[bytes, Prompt]]:
    """Yield each record's line, up to its answer, and its prompt."""
    answerer.rewriter.survey(lambda: (record for _, record in read_prompts(data, columns)))
    for number, (row, record) in enumerate(read_prompts(data, columns), 1):
        # To a run that was trained on conversations, plain text is a user's message.
        asked = record if record.turns or answerer.run.plain else columns.prompt_record(record.text)
        try:
            yield _opening(row), answerer.encode(asked)
        except InputError as error:
            raise InputError(f"{data}, record {number}: {error}") from None


def _as_json(value: object) -> bytes:
    """As `json.dumps`, but a decimal keeps its digits, and a table's dates become text."""
    if isinstance(value, Mapping):
        pairs = (_as_json(str(key)) + b": " + _as_json(each) for key, each in value.items())
        return b"{" + b", ".join(pairs) + b"}"
    if isinstance(value, list | tuple):
        return b"[" + b", ".join(map(_as_json, value)) + b"]"
    if isinstance(value, Decimal):
        return str(value).encode()
    # A lone surrogate becomes its escape in JSON.
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace")


def _opening(row: Mapping[str, Any]) -> bytes:
    """A record's line, up to its answer."""
    spare = next(name for n in count(1) if (name := "original_" * n + "answer") not in row)
    kept = {spare if name == "answer" else name: value for name, value in row.items()}
    return _as_json(kept | {"answer": ""}).removesuffix(b'""}')


def _resume(out: Path, openings: Sequence[bytes], origin: str) -> int:
    """Count the answers that `out` holds, and drop a line that a kill has torn."""
    note, done, whole = out.with_name(f".{out.name}.origin"), 0, 0
    with open_private(out, "a+b") as file:
        file.seek(0)
        for line in file:
            opening = openings[done] if done < len(openings) else None
            torn = not line.endswith(b"\n")
            start = line.rstrip(b"\0")[: len(opening or b"")]
            if opening is None or not (opening.startswith(start) if torn else start == opening):
                raise InputError(
                    f"{out} holds something other than answers to these records, and is left as "
                    "it is; choose another --out"
                )
            done, whole = (done, whole) if torn else (done + 1, whole + len(line))
        if done and not note.is_file():
            log.warning("%s is gone, so the answers in %s may be another run's", note.name, out)
        elif done and note.read_bytes() != origin.encode():
            raise InputError(
                f"{out} was answered by another run or with other options. Repeat that command to "
                "finish it, or choose another --out"
            )
        file.truncate(whole)
    out.chmod(0o600)
    write_private(note, origin.encode())
    return done
