"""Membership inference on a saved transcript, for records in the user's files."""

import random
from collections.abc import Sequence
from pathlib import Path

from splitward.attacks.attacker import Attacker, Knowledge
from splitward.attacks.base import NotApplicable
from splitward.attacks.membership import MembershipResult, infer_membership
from splitward.data.encoding import encode
from splitward.data.example import Example
from splitward.data.reading import read_records
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.settings import DEFAULT_MAX_TOKENS, DtypeChoice
from splitward.wire.transcript import Transcript


def audit_membership(
    folder: Path | str,
    members: Path | str,
    others: Path | str,
    *,
    columns: Columns = Columns(),
    model: str | None = None,
    sample: int = 500,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    device: str = "auto",
    dtype: DtypeChoice = "auto",
) -> list[MembershipResult]:
    """How well the server's weights tell `members`, which were trained on, from `others`.

    A record that is in both files is a member. At most `sample` of each kind are scored.
    """
    transcript = Transcript(folder)
    transcript.verify()
    checkpoint = open_checkpoint(model or transcript.manifest.model)
    attacker = Attacker(transcript, Knowledge(checkpoint, Compute.choose(device, dtype)))
    limit = min(max_tokens, checkpoint.max_positions)
    inside, outside = (
        dict.fromkeys(encode(read_records(path, columns), checkpoint.tokenizer, limit).examples)
        for path in (members, others)
    )
    unseen = [example for example in outside if example not in inside]
    try:
        return infer_membership(attacker, _some(list(inside), sample), _some(unseen, sample))
    except NotApplicable as error:
        raise InputError(f"membership does not apply to {folder}: {error}") from None


def _some(examples: Sequence[Example], count: int) -> list[Example]:
    return random.Random(0).sample(examples, min(count, len(examples)))
