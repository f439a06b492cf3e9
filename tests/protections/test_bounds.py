"""An epsilon is stated only where it holds for what is sent."""

import json
import math
import re

import pytest
from rigs import new_session

from splitward import RunOptions
from splitward.auditing.record import describe_mechanisms
from splitward.client.corpus import load_run_data
from splitward.data.records import Columns
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.marking import Marker
from splitward.protections.sanitize.quantities import Movement
from splitward.protections.sanitize.sanitiser import Sanitiser

# About the chance that two independent draws at epsilon 1 differ, for equal ages or near ones.
DIFFERENT = 0.94


@pytest.mark.parametrize(
    ("spec", "frozen", "stated"),
    [
        ("dp-forward+dp-sgd", False, ["dp-forward", "dp-sgd"]),
        ("mid+dp-forward", False, ["dp-forward"]),
        ("dp-forward+mid+dp-sgd", True, ["dp-sgd"]),
        ("dp-forward:epsilon=1000", True, []),
        ("dxp:eps=0.1", True, ["dxp"]),
        ("dxp:eps=0.1", False, []),
        ("dxp:eps=0.1+dualguard", True, []),
        ("dxp:eps=1000", True, []),
    ],
)
def test_no_bound_is_stated_past_learned_weights_or_the_samplers_reach(
    spec, frozen, stated, tiny_checkpoint
):
    stack = new_session(tiny_checkpoint, spec, freeze_head=frozen).protections
    assert [each.name for each in describe_mechanisms(stack, 2) if each.bounds] == stated


def differing(texts):
    ages = [re.findall(r"aged (\d+)", text) for text in texts]
    return sum(first != second for first, second in ages) / len(ages)


def test_two_equal_ages_in_a_text_come_out_as_two_near_ones_do():
    sanitisers = [
        Sanitiser(key.to_bytes(32), Marker(Detector()), Movement(epsilon=1)) for key in range(300)
    ]
    equal, near = (
        differing([each.rewrite(f"one aged 47, and one aged {age}") for each in sanitisers])
        for age in (47, 49)
    )
    assert near / math.e < equal == pytest.approx(DIFFERENT, abs=0.05)


@pytest.mark.parametrize(("spec", "share"), [("", DIFFERENT), (",consistent=true", 0)])
def test_each_turn_and_record_draws_its_own_noise(spec, share, tiny_checkpoint, tmp_path):
    data = tmp_path / "ages.jsonl"
    data.write_text(300 * (json.dumps({"prompt": "aged 47", "response": "aged 47"}) + "\n"))
    session = new_session(tiny_checkpoint, "sanitize:names=capitals,epsilon=1" + spec)
    corpus, again = (load_run_data(data, Columns(), RunOptions(), session) for _ in range(2))
    texts = [tiny_checkpoint.tokenizer.decode(example.ids) for example in corpus.train]
    assert differing(texts) == pytest.approx(share, abs=0.05)
    assert (len(set(texts)) > 100) == bool(share)
    assert corpus.encoded.digest == again.encoded.digest
