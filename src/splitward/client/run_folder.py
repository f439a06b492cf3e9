"""A run on disk. Rented disks vanish, so this is the copy that counts.

Whatever is read is checked first: against its seal, and against the other files.
"""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from splitward.client.corpus import record_digest
from splitward.client.metrics import Line, Metrics
from splitward.data.limits import load_json
from splitward.data.records import Columns, Record, flag_of
from splitward.errors import InputError
from splitward.files import claim_folder, draft_dir, sync_private, write_private
from splitward.model.checkpoint import Checkpoint, open_checkpoint
from splitward.model.optimiser import is_possible
from splitward.model.saving import exported_files, is_export_of
from splitward.plan_file import Fingerprint
from splitward.protections.stack import rewrites_text
from splitward.secret import Secret
from splitward.settings import Cut, Strict, TrainSettings, parse_as
from splitward.storage import (
    RESTORE,
    DamagedFile,
    Ledger,
    TensorFile,
    load_tensors,
    read_errors,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)
from splitward.training.session import party_state

log = logging.getLogger(__name__)

_KEY, _SURVEY, _STEPS = "secret.key", "survey", "ends/adam.steps"
HISTORY = "history.json"
_TRAINED = ".splitward-records.safetensors"
_MAKE_AGAIN = "Move it away, and `train` makes it again from the checkpoint"


class Selection(Strict):
    """How a run that keeps its best weights, and not its last, chooses them."""

    eval_every: int
    patience: int | None
    held_out: str = Field(description="The digest of the tokens that it evaluates.")


@dataclass(frozen=True)
class Best:
    """A run's state at its lowest held-out loss so far.

    It is part of each checkpoint, so that it is resumed, accepted and set aside with that.
    """

    loss: float
    state: dict[str, Tensor]

    @classmethod
    def of(cls, loss: float, state: Mapping[str, Tensor]) -> Self:
        """Copy a session's state, less the trunk's optimiser, which no answer needs."""
        kept = (name for name in state if not name.startswith("trunk/adam."))
        return cls(loss, {name: state[name].to("cpu", copy=True) for name in kept})

    @classmethod
    def within(cls, checkpoint: Mapping[str, Tensor]) -> Self | None:
        """Find it among a checkpoint's tensors."""
        state = party_state(checkpoint, "best")
        return cls(float(state.pop("loss")), state) if state else None

    @property
    def step(self) -> int:
        return int(self.state[_STEPS])

    def entries(self) -> dict[str, Tensor]:
        """Give the tensors that stand for it in a checkpoint."""
        state = self.state | {"loss": torch.tensor(self.loss, dtype=torch.float64)}
        return {f"best/{name}": each for name, each in state.items()}


def model_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pick the model's weights out of a state, under their names in the unsplit model."""
    named = party_state(state, "ends") | party_state(state, "trunk")
    # What protections keep has a slash in its name, or no dot.
    own = (name for name in named if "." in name and "/" not in name)
    return {name: named[name] for name in own if not name.startswith("adam.")}


class RunDescription(Strict):
    """What `run.json` holds: all that decides a run's weights, besides its secret."""

    format: Literal[1, 2] = 2
    settings: TrainSettings
    revision: str
    cut: Cut
    protect: str
    holdout: int
    data: str = Field(description="The fingerprint of the file's records.")
    tokens: str = Field(description="The digest of their tokens, in order.")
    columns: Columns = Field(default=Columns(), description="How its records were made of rows.")
    windows: bool | None = Field(
        default=None, description="Whether long plain text is divided. Version 0.1.0 does not say."
    )
    plain: bool | None = Field(default=None, description="Whether it used no chat template.")
    job: str = Field(default_factory=lambda: secrets.token_hex(16))
    key: str | None = Field(default=None, description="Tells its secret from any other.")
    start: str | None = Field(default=None, description="The digest of the weights it began with.")
    selection: Selection | None = None

    def differences(self, other: "RunDescription") -> list[str]:
        """What keeps `other` from resuming this run. Where it runs is free to change."""
        flags = self.settings.differences(other.settings, {"model", "device"})
        for name in ("cut", "protect", "holdout"):
            flags.append((f"--{name.replace('_', '-')}", getattr(self, name), getattr(other, name)))
        found = [f"{flag} was {was}, not {now}" for flag, was, now in flags if was != now]
        if self.revision != other.revision:
            found.append("the model's weights differ")
        if self.start != other.start:
            found.append("--start-from gives other weights, and can be left out to resume")
        if self.selection != other.selection:
            found.append("--keep-best, --patience or the evaluations that they compare differ")
        # Version 0.1.0 took another fingerprint of some records that give the same tokens.
        if self.data != other.data and (self.windows is not None or self.tokens != other.tokens):
            found.append("the data differ")
            # Only the flag is named, since a system message is private.
            changed = (
                name for name, value in self.columns if value != getattr(other.columns, name)
            )
            found += (f"{flag_of(name)} differs" for name in changed)
        elif not found and self.tokens != other.tokens:
            # Format 1 cannot tell its key, under which a protection may rewrite the records.
            keyed = self.key is None and rewrites_text(self.protect)
            blame = f"{_KEY} is not the one that it began with, or " if keyed else ""
            found.append(f"{blame}the data differ in their order or their tokens")
            if rewrites_text(self.protect):
                found[-1] += (
                    ". If no file has changed, another version began this run and rewrote them "
                    "otherwise: finish it with that, or give it to a new run as --start-from"
                )
        if self.windows is None and found and "the data differ" in found[-1]:
            found[-1] += (
                ". Version 0.1.0 began this run, and some files now give other text or tokens "
                "(`splitward preview` shows them). If the file is unchanged, leave out with "
                "--ignore-column any column that was not read then, or finish the run with that "
                "version; `generate` and `export` work on it as it is"
            )
        return found


class RunFolder:
    """A run's folder: its description, secret, checkpoints, metrics and result."""

    def __init__(self, path: Path | str) -> None:
        self.path = path = Path(path)
        self._run, self._key = path / "run.json", path / _KEY
        self._checkpoint = path / "checkpoint.safetensors"
        self.survey = path / _SURVEY
        # A later one, which waits here until the server has passed a check that covers it.
        self._unchecked = path / "checkpoint-unchecked.safetensors"
        self._metrics, self._result = Metrics(path / "metrics.jsonl"), path / "result.json"
        self._start, self._ledger = path / "start.safetensors", Ledger(path, "run")

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self._run.exists():
            self.run()  # Other programs have files of that name too.
        with claim_folder(self.path, self._run.name, "run", earlier=[_KEY, HISTORY, _SURVEY]):
            yield

    @property
    def exists(self) -> bool:
        return self._run.is_file()

    @property
    def started(self) -> bool:
        files = self._metrics.path, self._checkpoint, self._unchecked, self._result
        return any(file.exists() for file in files)

    def secret(self) -> Secret:
        """The run's key, made from the operating system's randomness on first use."""
        known = self.run().key if self._run.exists() else None
        if not (known or self.started or self._key.exists() or self._key.is_symlink()):
            write_private(self._key, Secret.fresh().key)
        with read_errors(self._key):
            secret = Secret(self._key.read_bytes())
        if len(secret.key) != 32 or known not in (None, _witness(secret)):
            raise self._wrong_key()
        return secret

    def _wrong_key(self) -> DamagedFile:
        return DamagedFile(self._key, "it is not the key that this run began with")

    def run(self) -> RunDescription:
        if not self._run.is_file():
            raise InputError(f"{self.path} is not a run: it has no {self._run.name}")
        remedy = f"{RESTORE}, or from the entry `run` of the checkpoint's metadata"
        values = read_json(self._run, remedy)
        return parse_as(
            RunDescription, values, f"{self._run} is not a run that this version can read"
        )

    def begin(self, wanted: RunDescription) -> RunDescription:
        """Start `wanted`, or give the stored run that it resumes."""
        if self._run.exists() or self.started:
            stored = self.run()
            if not (differences := stored.differences(wanted)):
                return stored
            if self.started:
                raise InputError(
                    f"{self._run} describes another run: {'; '.join(differences)}. Repeat its "
                    "command to resume it, or choose another --out"
                )
        wanted = wanted.model_copy(update={"key": _witness(self.secret())})
        write_json(self._run, wanted.model_dump(mode="json"))
        return wanted

    def keep_start(self, weights: Mapping[str, Tensor]) -> None:
        """Store the weights that the run begins with, unless a checkpoint has replaced them."""
        if weights and not (self.has_good_checkpoint or self._result.exists()):
            write_tensors(self._start, weights, {"job": self.run().job})

    def start(self) -> dict[str, Tensor]:
        """The trained weights that the run begins with, if any."""
        if (run := self.run()).start is None:
            return {}
        remedy = f"{RESTORE}, or give --start-from again"
        saved = read_tensors(self._start, remedy)
        if saved.notes.get("job") != run.job:
            raise DamagedFile(self._start, "it is of another run", remedy)
        return saved.tensors

    def save(self, state: Mapping[str, Tensor]) -> None:
        notes = {"run": self._run.read_text("utf-8"), "job": self.run().job}
        notes |= {"key": _witness(self.secret()), "metrics": self._metrics.vouch()}
        write_tensors(self._unchecked, state, notes)

    @property
    def has_good_checkpoint(self) -> bool:
        return self._checkpoint.exists()

    def accept(self) -> None:
        """Make the latest checkpoint the last good one."""
        if self._unchecked.exists():
            self._unchecked.replace(self._checkpoint)

    def reject(self) -> int:
        """Go back to the last good checkpoint, and give its step. A later one is set aside."""
        if self._unchecked.exists():
            self._unchecked.replace(self.path / "checkpoint-rejected.safetensors")
        self.rewind(step := _step(self._latest()))
        return step

    def state(self) -> dict[str, Tensor] | None:
        """The latest checkpoint, to go on training from. `trained` gives the state to use."""
        return latest.tensors if (latest := self._latest()) else None

    def saved_steps(self) -> int:
        """How many steps the latest checkpoint has behind it."""
        return _step(self._latest())

    def trained(self) -> dict[str, Tensor]:
        """The state to answer with and to export: the best, if the run keeps it, or the latest.

        Damage to what an answer does not need is only named.
        """
        if (latest := self._latest()) is None:
            if self._result.exists():
                raise DamagedFile(self._checkpoint, "it is missing")
            raise InputError(
                f"{self.path} has no checkpoint yet ({self._checkpoint.name}); run `splitward "
                "train` first"
            )
        for check in (self._check_older, self._check_metrics, self._finished):
            try:
                check(latest)
            except DamagedFile as damage:
                log.warning("%s", damage)
        return chosen_state(latest.tensors)

    def base_model(self, moved_to: Path | str | None = None) -> Checkpoint:
        """Open the model that the run was trained from, and refuse any other."""
        run = self.run()
        checkpoint = open_checkpoint(str(moved_to or run.settings.model))
        if checkpoint.revision != run.revision:
            raise InputError(
                f"{checkpoint.name} is not the model that {self.path} was trained from"
            )
        return checkpoint

    def note_trained(self, digests: NDArray[np.int64]) -> None:
        """Keep the `record_digest` of each record of the training set."""
        write_tensors(
            self.path / _TRAINED, {"digests": torch.from_numpy(digests)}, {"job": self.run().job}
        )

    def count_trained(self, file: Sequence[Record], chosen: Sequence[Record]) -> int | None:
        """Count those `chosen` from a file that are in the training set. None if it is unknown."""
        run, path = self.run(), self.path / _TRAINED
        if not path.exists():
            return (
                max(0, len(chosen) - run.holdout) if Fingerprint(file).hex() == run.data else None
            )
        digests = read_tensors(path, f"{RESTORE}, or delete it").tensors["digests"]
        return int(torch.isin(torch.tensor(list(map(record_digest, chosen))), digests).sum())

    def log(self, line: Mapping[str, Any]) -> None:
        self._metrics.add(line)

    def metrics(self) -> list[Line]:
        return self._metrics.lines()

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forget the steps after the checkpoint, which will be taken again. Gives the others."""
        return self._metrics.rewind(step)

    def result(self) -> dict[str, Any] | None:
        """What the run came to, or None if work is left. Any damage in the folder is refused."""
        latest = self._latest()
        self._check_older(latest)
        self._check_metrics(latest)
        if self._result.exists():
            return self._finished(latest)
        if latest is None and self.metrics():
            log.warning("there is no %s, so the run starts again at step 1", self._checkpoint)
        if self.run().format > 1:
            # Now, and not once the training is done.
            self._ledger.require_ours(map(Path.as_posix, exported_files(self.run().settings)))
        return None

    def finish(self, result: Strict) -> None:
        if self._result.exists():
            return  # Only the export was made again.
        with draft_dir(self.path) as place:
            (draft := place / self._result.name).write_text(result.model_dump_json(indent=2))
            self._ledger.put({draft.name: sync_private(draft)})

    def _latest(self) -> TensorFile | None:
        present = [path for path in (self._unchecked, self._checkpoint) if path.exists()]
        return self._load(present[0]) if present else None

    def _load(self, path: Path) -> TensorFile:
        if self._result.exists():
            loss = "keep only what was exported"
        elif self._unchecked.exists() and self._checkpoint.exists():
            loss = "go on from the other checkpoint"
        else:
            loss = "train from the first step"
        remedy, run = f"{RESTORE}, or move it away to {loss}", self.run()
        saved = read_tensors(path, remedy)
        if saved.is_sealed and saved.notes.get("job") == run.job:
            if saved.notes["key"] != _witness(self.secret()):
                raise self._wrong_key()
        elif saved.is_sealed or run.format > 1:
            raise DamagedFile(path, f"it is not of the run that {self._run.name} describes", remedy)
        elif _STEPS not in saved.tensors or not all(
            is_possible(party_state(saved.tensors, party)) for party in ("ends", "trunk")
        ):
            raise DamagedFile(path, "it holds values that training cannot give", remedy)
        return saved

    def _check_older(self, latest: TensorFile | None) -> None:
        if latest and latest.path != self._checkpoint and self._checkpoint.exists():
            self._load(self._checkpoint)

    def _check_metrics(self, latest: TensorFile | None) -> None:
        if latest or not self._result.exists():
            self._metrics.check(_step(latest), latest.notes.get("metrics") if latest else None)

    def _finished(self, latest: TensorFile | None) -> dict[str, Any] | None:
        """`result.json`, if it and all of the export are there."""
        if not self._result.exists():
            return None
        run, listed = self.run(), self._ledger.names()
        if changed := self._ledger.changed(listed):
            raise DamagedFile(changed[0], "it has changed since this run wrote it", _MAKE_AGAIN)
        weights, config = exported_files(run.settings)
        result = self._read_result(weights.parent.name)
        if latest and _step(latest) != result["steps"]:
            raise InputError(
                f"{latest.path} and {self._result} are of different steps. Restore the wrong one, "
                f"or move {self._result.name} away and `train` goes on from the checkpoint"
            )
        names = weights, config, *map(Path, sorted(listed))
        if missing := [name for name in names if not (self.path / name).exists()]:
            if latest is None:
                reason = f"it is missing, and so is {missing[0]}"
                raise DamagedFile(self._checkpoint, reason, f"{RESTORE}, or choose another --out")
            log.warning("%s is missing; `train` makes it again", self.path / missing[0])
            return None
        if weights.as_posix() not in listed:
            self._compare_export(latest, run)
        return result

    def _read_result(self, exported: str) -> dict[str, Any]:
        with read_errors(self._result, _MAKE_AGAIN):
            result = load_json(self._result.read_bytes())
        match result:
            case {
                "format": 1,
                "steps": int(),
                "eval_loss": float() | None as loss,
                "exported": name,
            }:
                step = result.get("best_step") or result["steps"]
                line = next((each for each in self.metrics() if each["step"] == step), {})
                if name == exported and loss == line.get("eval_loss", loss):
                    return dict(result)
        reason = f"it is not the result that {self._metrics.path.name} leads to"
        raise DamagedFile(self._result, reason, _MAKE_AGAIN)

    def _compare_export(self, latest: TensorFile | None, run: RunDescription) -> None:
        """With no ledger, as in format 1, export and checkpoint vouch for each other."""
        weights, config = (self.path / name for name in exported_files(run.settings))
        exported = load_tensors(weights, _MAKE_AGAIN).tensors
        trained = model_weights(chosen_state(latest.tensors)) if latest else {}
        if latest and not is_export_of(trained, exported, run.settings):
            if latest.is_sealed:
                raise DamagedFile(weights, "its weights are not the checkpoint's", _MAKE_AGAIN)
            raise InputError(
                f"{latest.path} and {weights} hold different weights, so one of them is damaged "
                "or was replaced. Restore it from a backup, or move it away"
            )
        with read_errors(config, _MAKE_AGAIN):
            load_json(config.read_bytes())


def chosen_state(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the best state in a checkpoint that keeps one, and otherwise its own."""
    return best.state if (best := Best.within(checkpoint)) else checkpoint


def _witness(secret: Secret) -> str:
    return secret.derive("the run's own key").key.hex()


def _step(checkpoint: TensorFile | None) -> int:
    return int(checkpoint.tensors[_STEPS]) if checkpoint else 0
