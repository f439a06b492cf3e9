"""Searches on a tiny model, with two protections that exist for these tests alone."""

import random

import pytest
from rich.console import Console

import splitward
from splitward.attacks.recovery import REGISTRY as ATTACKS
from splitward.auditing import planning, record
from splitward.auditing.options import PlanOptions
from splitward.auditing.plan_summary import print_plan
from splitward.auditing.screening import registered_ladders
from splitward.data.reading import read_records
from splitward.errors import InputError
from splitward.methods import Channel
from splitward.plan_file import Fingerprint, Plan
from splitward.protections.base import Protection
from splitward.protections.mixins import GradientMixin
from splitward.protections.pad import Pad
from splitward.protections.sanitize.protection import Sanitize
from splitward.protections.stack import REGISTRY as PROTECTIONS
from splitward.routes.comparison import compare_routes
from splitward.schemes.opening import scheme_of
from splitward.settings import Cut, Strict, TrainSettings


class Drown(Protection):
    """At strength 1 it sends noise alone, and at 0 changes nothing."""

    name, summary, utility = "drown", "", "degrading"
    covers = frozenset({Channel.FORWARD})
    ladder = ("strength=0", "strength=1", "strength=2")

    class Options(Strict):
        strength: int

    def drowned(self, values, crossing):
        # Not from `secret_for`, which follows the values' bits and so differs between CPUs.
        secret = self.context.secret.derive(crossing.phase, crossing.step, crossing.part)
        noise = secret.normal(*values.shape) * 0.02
        return 0 * values + noise if self.options.strength else values

    outgoing = drowned


class DrownGradient(GradientMixin, Drown):
    """Also ignores the server's output, which would give away the generated answers."""

    name, covers, ladder = "drown-gradient", frozenset({Channel.BACKWARD}), ("strength=1",)
    incoming = Drown.drowned
    outgoing, outgoing_gradient = Protection.outgoing, Drown.drowned


@pytest.fixture
def search(in_process, monkeypatch, write, rows, tiny_folder, tmp_path):
    known = (Drown, DrownGradient, Pad, PROTECTIONS.methods["masked"])
    monkeypatch.setattr(PROTECTIONS, "methods", {p.name: p for p in known})
    chosen = {name: ATTACKS.methods[name] for name in ("nearest", "labels", "completion")}
    others = {name: each for name, each in ATTACKS.methods.items() if not each.reads_text}
    monkeypatch.setattr(ATTACKS, "methods", chosen | others)
    for attack in chosen.values():
        monkeypatch.setattr(attack, "adapts_to", lambda protection: True)
        monkeypatch.setattr(attack, "by_default", lambda protections: True)
    monkeypatch.setattr(planning, "SCREENING_STEPS", 3)

    def search(untuned, protect=(), rows=rows, **options):
        """`untuned` is the loss to beat."""
        monkeypatch.setattr(record, "untuned_loss", lambda *_: untuned)
        planned = planning.plan(
            write(rows),
            tmp_path / "plan",
            # A random model's logits are so flat that any real tuning defeats `completion`.
            settings=TrainSettings(
                model=str(tiny_folder), dtype="float32", lr=1e-7, steps=8, max_tokens=72
            ),
            options=PlanOptions(**{"max_leak": 0.2} | options),
            cuts=[Cut(head=1, tail=1)],
            protect=protect,
        )
        console = Console(record=True, width=200)
        print_plan(planned, console, tmp_path / "plan")
        return planned, console.export_text()

    return search


def test_the_weakest_pair_that_holds_is_confirmed_on_fresh_records(search, tmp_path, monkeypatch):
    sent, fine_tune = {}, record.fine_tune

    def noting(session, sample, options, stage):
        if options.new_tokens:  # The run at home, for comparison, alone generates nothing.
            assert session.settings.freeze_head
            sent[options.thorough] = {item.record for item in sample.sent}
        return fine_tune(session, sample, options, stage)

    monkeypatch.setattr(record, "fine_tune", noting)
    planned, text = search(untuned=99.0)
    plan = Plan.load(tmp_path / "plan/plan.json")
    assert (plan.protect, plan.verdict) == (
        "drown:strength=1+drown-gradient:strength=1+pad",
        "resisted",
    )
    assert plan.data == Fingerprint(read_records(tmp_path / "data.jsonl")).hex()
    assert sent[False] and sent[True] and not sent[False] & sent[True]
    assert text.strip().startswith("PLAN")
    audited, path = plan.completing(TrainSettings()), tmp_path / "plan/plan.json"
    with monkeypatch.context() as patch:
        patch.setitem(PROTECTIONS.methods, "sanitize", Sanitize)  # Another route has it.
        found = compare_routes(tmp_path / "data.jsonl", settings=audited, plan=path)
    route = found.route("plan")
    assert route.obstacle is None and route.command.endswith(f"--plan {path}")
    assert route.estimate.tokens == found.steps * 4 * 72  # The plan pads.

    planned, text = search(untuned=0.1)
    assert planned.plan is None and not (tmp_path / "plan/plan.json").exists()
    assert "no better than the untuned model" in text and "--guard identifiers" in text


def test_a_class_that_is_not_installed_can_be_planned(search):
    class Mine(Drown):
        name = "mine"

    stack = [Mine.with_options(strength=1), "drown-gradient:strength=1", "pad"]
    planned, text = search(untuned=99.0, protect=[stack])
    assert planned.plan.protect == "mine:strength=1+drown-gradient:strength=1+pad" in text


def test_a_search_out_of_time_names_what_it_left(search):
    planned, text = search(untuned=99.0, minutes=1e-6)
    assert [trial.protect for trial in planned.search.trials] == ["none"]
    assert planned.plan is None and "lack of time" in text and "drown-gradient" in text


def test_another_file_called_plan_json_is_kept(search, tmp_path):
    (tmp_path / "plan").mkdir()
    (tmp_path / "plan/plan.json").write_text("mine")
    with pytest.raises(InputError):
        search(untuned=99.0)
    assert (tmp_path / "plan/plan.json").read_text() == "mine"


def test_the_default_search_spends_no_time_on_an_offload():
    topologies = {
        scheme_of([spec]).kind for ladder in registered_ladders("text") for spec in ladder[0]
    }
    assert topologies == {"split"}


def test_a_plan_for_identifiers_is_one_that_train_accepts(search, monkeypatch, tmp_path):
    """No one has reviewed the rare words, so only the rung that replaces them can pass."""
    rng = random.Random(0)
    rows = [
        {"text": f"{''.join(rng.choices('qxzvkj', k=6))} can call {rng.randrange(10**6, 10**7)}"}
        for _ in range(200)
    ]
    monkeypatch.setattr(Sanitize, "ladder", [f"names=capitals,{x}" for x in Sanitize.ladder[1:]])
    monkeypatch.setattr(PROTECTIONS, "methods", {"sanitize": Sanitize})
    planned, text = search(untuned=99.0, rows=rows, guard="identifiers")
    assert "rare_words=true" in planned.plan.protect.lower() and "context alone" in text
    remote = splitward.Remote(plan=tmp_path / "plan/plan.json", trust_server=True)
    run = tmp_path / "data.jsonl", tmp_path / "run"
    assert splitward.train(*run, settings=TrainSettings(steps=1), remote=remote).steps == 1
