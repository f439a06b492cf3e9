"""Whole audits of a tiny model."""

import json
import stat
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from rigs import record_run

from splitward.attacks.base import Attack, Guess
from splitward.attacks.recovery import REGISTRY
from splitward.auditing import audit as auditing
from splitward.auditing.options import AuditOptions
from splitward.auditing.recorded import audit_transcript
from splitward.data.encoding import encode
from splitward.data.reading import read_records
from splitward.errors import InputError
from splitward.methods import Channel
from splitward.protections.base import Protection
from splitward.protections.mixins import TextMixin
from splitward.protections.noise import Noise
from splitward.report.format import Report
from splitward.report.wording import findings
from splitward.settings import Cut


def replace_attack(monkeypatch, name, recover):
    monkeypatch.setattr(REGISTRY.methods[name], "fit", Attack.fit)
    monkeypatch.setattr(REGISTRY.methods[name], "recover", recover)


def junk(self, sequences):
    generator = torch.Generator().manual_seed(0)
    return [Guess(torch.randint(256, (s.length,), generator=generator)) for s in sequences]


def crash(self, *arguments):
    raise RuntimeError("broken on purpose")


def test_the_command_audits_through_a_real_server(write, rows, tiny_folder, tmp_path):
    out = tmp_path / "out"
    command = [sys.executable, "-m", "splitward", "audit", write(rows), "--out", out]
    command += ["--model", tiny_folder, "--steps", "3", "--sample", "8", "--max-leak", "0.1"]
    command += ["--stream-trunk"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 3, done.stderr
    assert done.stdout.strip().startswith("LEAKS")

    (trial,) = json.loads((out / "report.json").read_text())["trials"]
    assert (trial["cut"], trial["protect"], trial["verdict"]) == ([1, 1], "none", "leaks")
    assert trial["task"]["loss"] == trial["task"]["loss_unprotected"] > 0
    assert trial["task"]["loss_local_only"] == trial["task"]["loss"]
    attacks = {attack["name"]: attack for attack in trial["attacks"]}
    assert attacks["decode"]["token_accuracy"] > 0.95 > 0.5 > attacks["decode"]["blind_rouge_l"]
    windows = [window["window"] for window in attacks["decode"]["windows"]]
    assert windows == ["first", "last", "evaluation", "generation"]

    def quotes_a_record(text):
        return any(row["completion"] in text or row["prompt"] in text for row in rows)

    public = [(out / name).read_text() for name in ("report.json", "report.html")]
    assert not any(map(quotes_a_record, [*public, done.stdout, done.stderr]))
    assert quotes_a_record((out / "recovered.html").read_text())
    private = [out / "recovered.html", out / "transcripts", *(out / "transcripts").rglob("*")]
    assert out / trial["transcript"] / "manifest.json" in private
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in private)


def test_attacks_that_return_junk_give_inconclusive(run, write, rows, monkeypatch):
    for name in ("probe", "labels"):
        replace_attack(monkeypatch, name, junk)
    options = {"sample": 80, "new_tokens": 0}
    report = run(write(rows), protect=["noise:sigma=100"], options=options, settings={"steps": 20})
    for trial in report.trials:
        assert trial.verdict == "inconclusive"
        assert any("positive control failed" in reason.why for reason in trial.reasons)


def test_an_attack_that_crashes_has_no_score(run, write, rows, monkeypatch):
    replace_attack(monkeypatch, "probe", crash)
    (trial,) = run(write(rows), attacks=["probe"]).trials
    assert (trial.verdict, trial.leak) == ("inconclusive", None)
    assert (trial.attacks[0].status, trial.attacks[0].token_accuracy) == ("failed", None)


def test_rotate_never_resists_attacks_that_do_not_adapt(run, write, rows):
    plain, rotated = run(write(rows), protect=["rotate"], attacks=["probe"]).trials
    assert (plain.verdict, rotated.verdict) == ("leaks", "inconclusive")
    assert any("adapted to rotate" in reason.why for reason in rotated.reasons)


@pytest.mark.parametrize(("distinct", "copies"), [(5, 1), (12, 30)])
def test_few_or_repeated_records_still_show_the_leak(run, write, rows, distinct, copies):
    report = run(write(rows[:distinct] * copies), settings={"steps": 6})
    assert report.trials[0].verdict == "leaks" and report.data.repeats > 1
    sizes = [w.records for attack in report.trials[0].attacks for w in attack.windows]
    assert max(sizes) == report.data.trained < distinct


def test_plain_text_has_no_prompt(run, write, rows):
    report = run(write([{"text": row["completion"]} for row in rows]), options={"window": "last"})
    for attack in report.trials[0].attacks:
        assert [(w.window, w.records, w.parts[0].part) for w in attack.windows] == [
            ("last", 8, "text")
        ]


class SwapsDigits(TextMixin, Protection):
    name, summary, utility, covers = "swaps-digits", "", "degrading", frozenset({Channel.FORWARD})

    def rewrite(self, text):
        return text.translate(str.maketrans("0123456789", "5678901234"))


def test_identifiers_are_scored_as_they_were_before_rewriting(run, write, rows):
    plain, rewritten = run(write(rows), protect=[SwapsDigits], attacks=["decode"]).trials
    for trial, share in ((plain, 1), (rewritten, 0)):
        for window in trial.attacks[0].windows:
            assert window.parts[0].identifiers.value == share
    assert rewritten.verdict == "leaks"


def test_one_failed_trial_costs_no_other(run, write, rows, monkeypatch):
    monkeypatch.setattr(Noise, "outgoing", crash)
    trials = run(write(rows), protect=["noise", "rotate"]).trials
    assert [bool(trial.error) for trial in trials] == [False, True, False]
    assert [trial.verdict for trial in trials[:2]] == ["leaks", "inconclusive"]


def test_an_interrupted_audit_resumes_and_spares_the_earlier_one(run, write, rows, tmp_path):
    data, stages = write(rows), []
    whole = run(data, protect=["noise"])
    before = (tmp_path / "out/report.json").read_bytes()

    def interrupt(trial, stage, done, total):
        if trial.startswith("noise") and stage == "evaluating":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(data, protect=["noise"], progress=interrupt)
    assert (tmp_path / "out/report.json").read_bytes() == before
    resumed = run(data, protect=["noise"], progress=lambda trial, *_: stages.append(trial))
    assert not any(trial.startswith("no protection") for trial in stages)
    for again, first in zip(resumed.trials, whole.trials, strict=True):
        assert again.task == first.task
        assert [a.windows for a in again.attacks] == [a.windows for a in first.attacks]
        assert (tmp_path / "out" / again.transcript / "frames-0000.bin").exists()


def test_an_existing_folder_loses_nothing_of_the_users(run, write, rows, tmp_path):
    out, data = tmp_path / "out", write(rows)
    out.mkdir()
    (out / "report.html").write_text("mine")
    with pytest.raises(InputError, match="was not written by an audit"):
        run(data)
    (out / "report.html").rename(out / "notes.html")
    old = run(data, cuts=[Cut(head=2, tail=1)]).trials[0].transcript
    (out / old / "notes.txt").write_text("mine")
    new = run(data)
    assert Report.model_validate_json((out / "report.json").read_text()) == new
    assert (out / "notes.html").read_text() == (out / old / "notes.txt").read_text() == "mine"
    assert not (out / old / "manifest.json").exists()


class ReadsNoText(Attack):
    name, summary, channel, reads_text, recover = "reads-no-text", "", Channel.FORWARD, False, junk


@pytest.mark.parametrize(
    "bad",
    [
        {"protect": ["noise:sgima=1"]},
        {"attacks": ["x"]},
        {"attacks": [ReadsNoText]},
        {"cuts": [Cut(head=2, tail=2)]},
    ],
)
def test_bad_choices_are_refused_before_any_work(run, write, rows, tmp_path, monkeypatch, bad):
    monkeypatch.setattr(auditing, "open_runner", crash)
    with pytest.raises(InputError):
        run(write(rows), **bad)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("first", "verdict"), [(0, "leaks"), (200, "inconclusive")])
def test_a_recorded_run_leaks_its_own_file(write, rows, tiny_checkpoint, tmp_path, first, verdict):
    examples = encode(read_records(write(rows[:200])), tiny_checkpoint.tokenizer, 48).examples
    transcript, _ = record_run(tiny_checkpoint, examples, tmp_path / "run", steps=5)
    data, options = write(rows[first : first + 200]), AuditOptions(sample=16)
    report = audit_transcript(
        data, transcript.folder, tmp_path / "out", options=options, attacks=["decode"]
    )
    assert [trial.verdict for trial in report.trials] == [verdict]
    assert (report.trials[0].attacks[0].token_accuracy > 0.95) == (verdict == "leaks")


def test_masked_is_proven_while_joined_transcripts_give_the_text(run, write, rows, tmp_path):
    report = run(write(rows), protect=["masked"], settings={"steps": 2})
    masked = report.trials[1]
    assert masked.verdict == "proven" and "collude" in masked.reasons[0].why
    assert {attack.server for attack in masked.attacks} == {1, 2}
    assert masked.leak < 0.15 and masked.joined.token_accuracy > 0.9
    assert (tmp_path / "out" / masked.transcript / "server-2/manifest.json").exists()


def test_decoys_hide_nothing(run, write, rows):
    decoys = write(rows[200:], "decoys.jsonl")
    report = run(write(rows[:200]), protect=[f"chaff:file={decoys}"], attacks=["decode"])
    trial = report.trials[1]
    assert "decoys.jsonl" not in report.model_dump_json()
    assert trial.verdict == "leaks" and trial.leak > 0.95


def test_a_warm_up_is_attacked_and_an_epsilon_names_its_channel(run, write, rows, tmp_path):
    _, admi, private = run(write(rows), protect=["admi:warm_steps=1", "dp-sgd"]).trials
    assert "warm-up" in [window.window for window in admi.attacks[0].windows]
    assert [bound.channel for bound in private.mechanisms[0].bounds] == ["backward"]
    assert "forward" in private.open_channels
    assert "no epsilon holds for the run" in (tmp_path / "out/report.html").read_text()


def test_membership_is_told_from_the_tuned_weights(run, write, rows, tmp_path):
    settings = {"steps": 24, "lr": 1e-2, "full": True}
    report = run(write(rows[:24]), attacks=["nearest", "membership"], settings=settings)
    auc = {row.score: row.auc for row in report.trials[0].membership}
    assert auc["reference"] > auc["control"]
    assert "tuned weights remember" in (tmp_path / "out/report.html").read_text()


def test_whole_answers_are_scored_on_request(run, write, rows):
    task = run(write(rows), attacks=["nearest"], options={"answers": True}).trials[0].task
    assert 0 <= task.answer_rouge_l == task.answer_rouge_l_unprotected < 0.5


def test_a_slow_attack_is_scored_as_one_spot_check(run, write, rows, monkeypatch):
    monkeypatch.setattr(REGISTRY.methods["probe"], "most_sequences", 4)
    options = {"sample": None, "new_tokens": 0}
    (trial,) = run(write(rows), attacks=["probe"], options=options).trials
    assert trial.attacks[0].spot_check and trial.verdict == "leaks"
    assert [(w.window, w.records) for w in trial.attacks[0].windows] == [("sampled", 4)]


def headline(trial):
    figures = defaultdict(list)
    for found in findings(trial.attacks):
        figures[found.attack.channel, found.name, found.part, found.kind].append(found.figure.value)
    return trial.verdict, {key: max(values) for key, values in figures.items()}


def test_skipped_attacks_are_named_and_would_have_changed_nothing(run, write, rows, tmp_path):
    data, protect = write(rows), ["noise:sigma=0.1"]
    quick = run(data, protect=protect, attacks=[])
    assert "Skipped where the text was already read" in (tmp_path / "out/report.html").read_text()
    every = [attack.name for attack in quick.trials[1].attacks] + quick.trials[1].skipped
    whole = run(data, protect=protect, attacks=every)
    for short, long in zip(quick.trials, whole.trials, strict=True):
        assert {"probe", "nearest", "distinguish"} <= set(short.skipped)
        assert not long.skipped and "probe" in [attack.name for attack in long.attacks]
        assert headline(short) == headline(long)
        assert [game.clue for game in short.distinguish.games] == ["length"]


def test_the_control_skips_nothing_while_another_verdict_rests_on_it(run, write, rows, monkeypatch):
    monkeypatch.setattr(Noise, "outgoing", crash)
    control, failed = run(write(rows), protect=["noise"], attacks=[]).trials
    assert failed.error and control.verdict == "leaks" and not control.skipped


def test_a_channel_that_is_partly_read_faces_every_attack(run, write, rows):
    _, noisy = run(write(rows), protect=["noise:sigma=3"], attacks=[]).trials
    assert noisy.verdict == "leaks"
    assert {"probe", "nearest", "shared"} <= {attack.name for attack in noisy.attacks}
