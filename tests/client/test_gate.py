"""A plan lets through what its audit measured, once. The plans here come from `plan` itself."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from tiny import save_model

import splitward
from benchmarks.cheating import Server, remote
from splitward import Cut, InputError, RunOptions, TrainSettings
from splitward.auditing import planning
from splitward.auditing.config import TrialSpec, configure
from splitward.auditing.options import AuditOptions
from splitward.auditing.sample import draw_sample, open_source
from splitward.data.records import Columns
from splitward.errors import LinkError
from splitward.model.checkpoint import open_checkpoint
from splitward.protections.stack import parse_protections

AUDITED = {"batch_size": 4, "max_tokens": 32, "lr": 1e-3, "dtype": "float32"}
RECORDS = 7


class Interrupted(Exception):
    pass


def interrupt(progress):
    raise Interrupted


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(str(save_model(tmp_path_factory.mktemp("model"), "gpt2", n_layer=3)))


@pytest.fixture
def site(checkpoint, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "splitward")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    with Server(checkpoint).standing_in() as server:
        yield Site(server, monkeypatch, tmp_path).write(f"{n} is here" for n in range(RECORDS))


@dataclass
class Site:
    server: Server
    monkeypatch: pytest.MonkeyPatch
    folder: object

    def write(self, texts):
        self.data, self.file = self.folder / "data.jsonl", self.folder / "plan.json"
        self.data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return self

    def settings(self, **changes):
        return TrainSettings(model=str(self.server.service.checkpoint.folder), **AUDITED | changes)

    def plan(self, spec="noise:sigma=9", repeats=1, **changes):
        """The plan of a confirmation that is taken to have resisted."""
        settings = self.settings(freeze_head=True, **changes)
        config = configure(self.server.service.checkpoint, settings, AuditOptions())
        sample = draw_sample(open_source(self.data, Columns(), None, config.options), config)
        trial = Mock(verdict="resisted", assumption=None)
        summary = sample.summary.model_copy(update={"repeats": repeats})
        report = SimpleNamespace(
            trials=[None, trial], setup=config.summarize(), data=summary, guards="text", budget=0.05
        )
        self.monkeypatch.setattr(planning, "_audit", lambda *_: report)
        candidate = TrialSpec(Cut(head=1, tail=1), parse_protections(spec))
        nothing = planning.Planned(None, None, None, [], [])
        found = planning._confirm(candidate, None, config, sample, None, nothing)
        found.plan.save(self.file)
        return found.plan

    def through(self, plan=None, **changes):
        return remote(**{"trust_server": False, "plan": plan or self.file} | changes)

    def train(self, out="run", settings=(), options=(), **arguments):
        arguments.setdefault("remote", self.through())
        options = RunOptions(check_share=0, checkpoint_every=1, **dict(options))
        settings = self.settings(**{"steps": 1} | dict(settings))
        return splitward.train(
            self.data, self.folder / out, settings=settings, options=options, **arguments
        )

    def sequences(self):
        found = (got for place, got in self.server.received.items() if place[0] == "forward")
        return [states for got in found for states in got.values()]


@pytest.mark.parametrize(
    "change",
    [
        {"full": True},
        {"rank": 64},
        {"targets": "c_attn"},
        {"lr": 1e-2},
        {"max_tokens": 16},
        {"batch_size": 1},
        {"accumulate": 2, "batch_size": 2},
        {"micro_batch_tokens": 1},
        {"wire_int8": True},
        {"dtype": "bfloat16"},
        {"clip": 0},
    ],
    ids=str,
)
def test_a_plan_pins_each_setting_that_changes_a_leak(change, site):
    site.plan()
    with pytest.raises(InputError, match=f"audited --{next(iter(change)).replace('_', '-')}"):
        site.train(settings=change)
    assert not site.server.received


def test_a_run_takes_the_audited_settings_and_is_shown_its_budget(site, caplog):
    site.plan(repeats=3, rank=2)
    splitward.train(site.data, site.folder / "run", remote=site.through())
    stored = json.loads((site.folder / "run/run.json").read_text())["settings"]
    assert (AUDITED | {"rank": 2, "freeze_head": True}).items() <= stored.items()
    assert "budget of 5% of the text" in caplog.text
    assert "3 sends of each record: this run takes 1, which leaves 2" in caplog.text


@pytest.mark.parametrize("spec", ["sanitize:terms=list.txt", "chaff:file=list.txt"])
def test_a_plan_pins_a_file_by_its_contents(spec, site):
    (site.folder / "list.txt").write_text("".join(f"word{n}\n\n" for n in range(40)))
    site.plan(spec)
    (site.folder / "list.txt").write_text("".join(f"other{n}\n\n" for n in range(40)))
    with pytest.raises(InputError, match=r"other contents of .*list\.txt"):
        site.train()


def test_a_plan_pins_the_corrections_by_their_contents(site):
    (site.folder / "fix.txt").write_text("replace: Okafor\n")
    site.plan("sanitize:names=capitals,corrections=fix.txt")
    (site.folder / "fix.txt").write_text("keep: Okafor\n")
    with pytest.raises(InputError, match=r"other contents of .*fix\.txt"):
        site.train()


def test_a_plan_is_spent_by_its_runs_and_not_by_resuming_one(site):
    site.plan(repeats=2)
    with pytest.raises(Interrupted):
        site.train("first", {"steps": None}, progress=interrupt)
    site.train("second")
    site.server.received.clear()
    with pytest.raises(InputError, match="the plan is spent"):
        site.train("third")
    shutil.copytree(site.folder / "first", site.folder / "twin")
    with pytest.raises(InputError, match="the plan is spent"):
        site.train("twin", {"steps": None})
    assert not site.server.received
    (site.folder / "first").rename(site.folder / "moved")
    assert site.train("moved", {"steps": None}).steps == 2


@pytest.mark.parametrize("lost", ["the plan's folder", "the home folder"])
def test_neither_a_copied_plan_nor_a_new_home_renews_it(lost, site):
    site.plan()
    site.train("first")
    if lost == "the home folder":
        shutil.rmtree(site.folder / "state", ignore_errors=True)
    else:
        (site.folder / "elsewhere").mkdir()
        site.file = site.file.rename(site.folder / "elsewhere/other.json")
    with pytest.raises(InputError, match="the plan is spent"):
        site.train("second")


def test_a_run_that_reaches_no_server_spends_nothing(site):
    site.plan()
    site.server.fault = lambda request: "drop"
    with pytest.raises(LinkError):
        site.train("first", remote=site.through(retry_seconds=0))
    site.server.fault = lambda request: None
    site.train("at home", remote=splitward.Remote(plan=site.file))
    assert site.train("second").steps == 1


def test_runs_that_start_together_share_what_is_left(site):
    from splitward.client.gate import Account, Charge

    plan = site.plan(repeats=3)

    def spend(number):
        charge = Charge(job=str(number), folder=site.folder, eval_every=None, sends=1)
        try:
            Account(plan, site.file).spend(charge)
        except InputError:
            return False
        return True

    with ThreadPoolExecutor(12) as pool:
        assert sum(pool.map(spend, range(12))) == 3


def test_planning_again_in_the_same_folder_keeps_the_account(site):
    first = site.plan(repeats=1)
    site.train("first")
    second = site.plan(repeats=2)
    first.save(site.file)
    candidate = Mock()
    search = Mock(screened=[], untried=[], candidates=lambda: [candidate])
    site.monkeypatch.setattr(planning, "Screening", lambda *_: search)
    site.monkeypatch.setattr(planning, "publish", lambda *_: Mock(trials=[None]))
    # The file is too small for a second sample, which the stand-in confirmation does not read.
    site.monkeypatch.setattr(planning, "draw_sample", lambda *given, **_: draw_sample(*given))
    site.monkeypatch.setattr(planning, "_confirm", lambda *given: replace(given[-1], plan=second))
    planning.plan(site.data, site.folder, settings=site.settings(), protect=["noise"])
    site.train("second")
    with pytest.raises(InputError, match="the plan is spent"):
        site.train("third")


def test_a_plan_covers_no_prompt(site):
    site.plan()
    site.train()
    site.server.received.clear()
    with pytest.raises(InputError, match="no prompt"):
        list(splitward.generate(site.folder / "run", "A new secret", remote=site.through()))
    assert not site.server.received
    trusted = site.through(trust_server=True)
    list(splitward.generate(site.folder / "run", "Hello", remote=trusted, max_new_tokens=1))
    assert site.server.received


@pytest.mark.parametrize("begun", ["at home", "under the plan"])
def test_a_trunk_that_was_tuned_at_home_is_not_uploaded(begun, site):
    site.plan(batch_size=2)
    settings, home = {"steps": None, "batch_size": 2}, splitward.Remote(plan=site.file)
    for through in (home if begun == "at home" else site.through(), home):
        with pytest.raises(Interrupted):
            site.train(settings=settings, remote=through, progress=interrupt)
    site.server.fault = lambda request: pytest.fail(f"{request.op} was sent")
    with pytest.raises(InputError, match="taken at home"):
        site.train(settings=settings)


def test_a_plan_of_format_1_opens_and_vouches_for_no_settings(site):
    fields = "model revision cut protect data repeats guards budget verdict assumption"
    old = site.plan().model_dump(mode="json", include=set(fields.split()))
    site.file.write_text(json.dumps(old | {"format": 1}))
    with pytest.raises(InputError, match=r"format 1.*`splitward plan` again"):
        site.train(settings={"full": True})
    assert site.train(remote=site.through(trust_server=True)).steps == 1
    with pytest.raises(InputError, match="the plan is spent"):
        site.train("second", remote=site.through(trust_server=True))


def test_an_opening_may_not_be_shared_far_more_widely_than_in_the_audit(site):
    site.write(f"One long opening, and {n}" for n in range(400)).plan(steps=2)
    with pytest.raises(InputError, match="400 records open with the same words"):
        site.train(settings={"steps": 100})


def test_a_copy_that_is_held_out_counts_too(site):
    site.plan()
    trusted = site.through(trust_server=True)
    with pytest.raises(InputError, match="send a record 2 times"):
        site.train(remote=trusted, options={"eval_data": site.data})


def test_one_epoch_sends_each_record_once_whatever_the_batch_size(site):
    site.plan()
    assert site.train(settings={"steps": None}).steps == 2
    lines = (site.folder / "run/metrics.jsonl").read_text().splitlines()
    first, last = (json.loads(line)["tokens"] for line in lines)
    assert sum(map(len, site.sequences())) == first + last == RECORDS * first / 4


def test_an_evaluation_before_the_first_step_is_a_send_like_any_other(site):
    site.plan()
    with pytest.raises(InputError, match="send a record 2 times"):
        site.train(options={"holdout": 2, "eval_first": True})
    assert site.train(options={"holdout": 2}).eval_loss_before is None
    assert splitward.statement(site.folder / "run").exposure == "planned"


def test_a_plan_covers_no_trained_start_and_no_early_stop(site):
    site.plan(repeats=2)
    site.train("first", remote=splitward.Remote(plan=site.file))
    site.server.received.clear()  # The stand-in serves a run at home too.
    start = {"start_from": site.folder / "first"}
    for options in (start, {"holdout": 2, "eval_every": 1, "patience": 1}):
        with pytest.raises(InputError, match=r"does not cover.* --(start-from|patience)"):
            site.train(options=options)
    assert not site.server.received
    site.train(options=start, remote=site.through(trust_server=True))
    assert splitward.statement(site.folder / "run").exposure == "readable"


def test_each_example_of_a_record_counts_as_a_send(site):
    # With no stop in its history, this template gives each answer an example of its own.
    tokenizer = site.server.service.checkpoint.tokenizer
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}"
    site.monkeypatch.setattr(tokenizer, "chat_template", template)
    site.monkeypatch.setattr(type(site.server.service.checkpoint), "tokenizer", tokenizer)
    roles = ["user", "assistant"] * 2
    rows = ([{"role": role, "content": f"{n}"} for role in roles] for n in range(RECORDS))
    site.data.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    site.plan()
    with pytest.raises(InputError, match="would send a record 2 times"):
        site.train()
    assert not site.sequences()


def test_a_run_under_a_plan_sends_no_text_past_the_audited_length(site, caplog):
    site.write(f"{n} is here. " * 9 for n in range(RECORDS)).plan()
    site.train(settings={"steps": None})
    assert json.loads((site.folder / "run" / "result.json").read_text())["steps"] == 2
    assert "a new plan with --max-tokens 100 would keep everything" in caplog.text
