"""Replace the identifiers of a file under a key before it is tokenised, and restore answers."""

import json
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from splitward.data.records import Record, Rewrite
from splitward.errors import InputError
from splitward.files import private_dir
from splitward.methods import Channel
from splitward.protections.base import Protection, RunContext
from splitward.protections.mixins import TextMixin
from splitward.protections.sanitize.corrections import ReplacementOptions
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.made_up import MadeUpTable, MadeUpWords
from splitward.protections.sanitize.marking import Marker
from splitward.protections.sanitize.quantities import Movement
from splitward.protections.sanitize.sanitiser import Sanitiser
from splitward.protections.sanitize.table import StandIns
from splitward.settings import Strict, parse_as
from splitward.storage import RESTORE, read_json, write_json

_FIRST_FORMAT = {"stand_ins": "made-up", "names": "capitals"}
_REMEDY = f"{RESTORE}, or delete it to have the file searched again"


class Survey(Strict):
    """What a run found in its file, so that it resumes alike under any later detector."""

    format: Literal[1] = 1
    stand_ins: StandIns
    findings: dict[str, str]


class Sanitize(TextMixin, Protection):
    """De-identification: each identifier that is found gets a stand-in, throughout the file."""

    name = "sanitize"
    summary = (
        "Replaces the identifiers that it finds. The server reads everything else, and context "
        "alone can identify a person."
    )
    source = "Preempt, Roy Chowdhury et al., arXiv:2504.05147"
    departures = (
        "FF1 in place of FF3, which is broken; a field under a million values gets a keyed draw.",
        "Detection is by patterns, lists and token classifiers, not by a generative model.",
        "Names are invented, not drawn from a list, so that none is mistaken for a real person.",
        "A record's dates and ages move together, with no epsilon, unless `epsilon` is given.",
        "Epsilon is per 2 years of age, 15 days or 5% of an amount, not per hundredth of a range.",
        "Only stand-ins that were issued are restored.",
    )
    covers = frozenset(Channel)
    alters = frozenset()  # What it replaces is under a secret key, and the rest crosses as it is.
    utility = "degrading"
    private_options = frozenset({"terms", "corrections", "keep_terms"})
    earlier_options = (_FIRST_FORMAT | {"consistent": True}, _FIRST_FORMAT)
    ladder = ("", "every_number=true", "every_number=true,rare_words=true")

    class Options(ReplacementOptions):
        epsilon: float | None = Field(
            default=None,
            ge=0.01,
            le=100,
            description="Noise each age, date and amount by itself. Intervals are then lost.",
        )
        day_first: bool = Field(
            default=False, description="Read 01/02/2024 as 1 February, whatever other dates show."
        )
        consistent: bool = Field(
            default=False, description="Move ages, dates and amounts alike in all records."
        )
        stand_ins: Literal["plausible", "made-up"] = Field(
            default="plausible", description="made-up gives those of version 0.1.0, text by text."
        )

    options: Options

    def __init__(self, options: Options, context: RunContext) -> None:
        super().__init__(options, context)
        self._sanitiser: Sanitiser | MadeUpWords
        if options.stand_ins == "made-up":
            self._sanitiser = self._made_up(options)
        else:
            movement = Movement(options.epsilon, options.consistent, options.day_first)
            self._sanitiser = Sanitiser(context.secret.key, Marker.from_options(options), movement)

    def _made_up(self, options: Options) -> MadeUpWords:
        if options.corrections or options.keep_terms or options.rare_words:
            raise InputError("stand_ins=made-up takes no corrections, keep_terms or rare_words")
        return MadeUpWords(
            self.context.secret.key,
            Detector.from_options(options),
            epsilon=options.epsilon or 1.0,
            day_first=options.day_first,
            consistent=options.consistent,
        )

    def survey_cost(self) -> tuple[float, int]:
        # BERT-base reads about a fifth of clinical text, at four characters a token.
        return (85e6 / 5 / 4, 438 * 10**6) if self.options.names == "models" else (0.0, 0)

    def survey(self, records: Iterable[Record], kept: Path | None = None) -> None:
        if isinstance(sanitiser := self._sanitiser, MadeUpWords):
            return
        findings = sanitiser.marker.findings
        if kept and kept.exists():
            stored = parse_as(Survey, read_json(kept, _REMEDY), f"{kept} is of a later version")
            findings.known |= stored.findings
            sanitiser.recall(stored.stand_ins)
        sanitiser.survey(records)
        if findings.detector.tagger:  # Training needs the memory.
            findings.detector.tagger.unload()
        if kept and not kept.exists():
            survey = Survey(stand_ins=sanitiser.marker.state, findings=findings.known)
            private_dir(kept.parent)
            write_json(kept, survey.model_dump(mode="json"))

    def rewrite(self, text: str) -> str:
        if isinstance(self._sanitiser, MadeUpWords):
            return self._sanitiser.rewrite(text, place=text)
        return self._sanitiser.rewrite(text)

    def rewrite_record(self, record: Record, number: int) -> Record:
        if isinstance(sanitiser := self._sanitiser, Sanitiser):
            return sanitiser.rewrite_record(record, number)[0]
        turns = count()
        return record.map_text(
            lambda text: sanitiser.rewrite(text, f"{number},{next(turns)},{text}")
        )

    def rewrite_prompt(self, record: Record) -> tuple[Record, Rewrite]:
        if isinstance(self._sanitiser, Sanitiser):
            return self._sanitiser.rewrite_record(record)
        return super().rewrite_prompt(record)

    def restore(self, text: str) -> str:
        return self._sanitiser.restore(text)

    def get_extra_state(self) -> Tensor:
        """The run's decisions, and the stand-ins that the model may use in a later answer."""
        sanitiser = self._sanitiser
        state = sanitiser.marker.state if isinstance(sanitiser, Sanitiser) else sanitiser.issued
        return torch.frombuffer(bytearray(state.model_dump_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        values = json.loads(state.cpu().numpy().tobytes())
        if values["format"] == 1:
            if isinstance(self._sanitiser, Sanitiser):
                unset = _FIRST_FORMAT.keys() - self.options.model_fields_set
                first = self.options.model_copy(update={key: _FIRST_FORMAT[key] for key in unset})
                self._sanitiser = self._made_up(first)
            self._sanitiser.remember(MadeUpTable.model_validate(values))
        elif isinstance(self._sanitiser, Sanitiser):
            self._sanitiser.recall(parse_as(StandIns, values, "this version cannot read the run"))
