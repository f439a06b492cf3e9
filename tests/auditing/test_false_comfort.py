"""Whole audits in which a careless judge would report less than the server can read."""

import random
from pathlib import Path

import pytest
from rich.console import Console

from splitward.attacks.recovery import REGISTRY as ATTACKS
from splitward.attacks.recovery import attack_transcript
from splitward.auditing.options import AuditOptions
from splitward.auditing.recorded import audit_transcript
from splitward.errors import InputError
from splitward.methods import Channel
from splitward.protections.base import Protection
from splitward.protections.mixins import GradientMixin, TextMixin
from splitward.protections.stack import REGISTRY as PROTECTIONS
from splitward.protections.stack import parse_protections
from splitward.report.terminal import print_summary
from splitward.schemes.base import Scheme

GIVEN = ["amara", "daniel", "ingrid", "rafael", "priya", "oscar", "leila", "martin"]
FAMILY = ["mensah", "kowalski", "ferreira", "lindgren", "yamamoto", "hassan", "moreau", "gupta"]
WORDS = [
    "my",
    "new",
    "card",
    "has",
    "not",
    "come",
    "yet",
    "so",
    "can",
    "you",
    "send",
    "it",
    "to",
    "the",
    "office",
    "this",
    "week",
    "please",
]
IDENTIFIERS = {"guard": "identifiers", "max_leak": 0.2, "sample": 24}
BY_CAPITALS = "sanitize:names=capitals"
"""A detector that misses much, which the audit has to notice."""


def sentence(rng, words=5):
    return " ".join(rng.choices(WORDS, k=words))


def rows_of(make, count=90):
    rng = random.Random(0)
    return [make(rng) for _ in range(count)]


def printed(report):
    console = Console(width=120, record=True)
    print_summary(report, console, Path("out"))
    return " ".join(console.export_text().split())


def reasons(trial):
    return " ".join(f"{reason.why} {reason.remedy}" for reason in trial.reasons)


def sanitised(run, write, name, protect="sanitize", **options):
    """Every record has a long number, which `sanitize` does replace."""
    rows = rows_of(
        lambda rng: {"text": f"{name(rng)} {rng.randrange(10**7, 10**8)} {sentence(rng)}"}
    )
    report = run(
        write(rows),
        protect=[protect],
        attacks=["probe", "labels", "completion"],
        options=IDENTIFIERS | options,
        settings={"steps": 6, "lr": 1e-7},
    )
    return report, report.trials[1]


@pytest.mark.parametrize(
    "name",
    [
        lambda rng: f"{rng.choice(GIVEN)} {rng.choice(FAMILY)}",
        lambda rng: f"{rng.choice(FAMILY).title()} has",
    ],
    ids=["lower case", "opens a sentence"],
)
def test_names_that_sanitize_misses_are_a_leak(run, write, name):
    report, trial = sanitised(run, write, name, BY_CAPITALS)
    assert trial.verdict == "leaks" and not report.passed
    assert "of the names from" in reasons(trial)


def test_names_that_it_finds_are_resisted_and_are_not_in_the_transcript(run, write, tmp_path):
    _, trial = sanitised(run, write, lambda rng: f"{rng.choice(GIVEN)} {rng.choice(FAMILY)}")
    assert trial.verdict == "resisted" and "name" in trial.kinds
    read = attack_transcript(tmp_path / "out" / trial.transcript, "decode")
    words = {word for each in read for word in each.text.split()}
    assert words >= set(WORDS) and words.isdisjoint(GIVEN + FAMILY)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        (lambda rng: "".join(rng.choices("龘靐齉爩鱻麤", k=3)), "planted bare, in Cjk script"),
        (lambda rng: "".join(rng.choices("qxzvkj", k=6)), "rare words that may be names"),
    ],
    ids=["no capitals", "in no list"],
)
def test_names_that_no_finder_knows_are_never_resisted(run, write, name, why):
    _, trial = sanitised(run, write, name, BY_CAPITALS)
    assert trial.verdict == "inconclusive" and why in reasons(trial)


def test_a_verdict_on_identifiers_names_the_kinds_that_it_measured(run, write):
    report, trial = sanitised(run, write, lambda rng: "for")
    assert trial.verdict == "resisted", reasons(trial)
    text = printed(report)
    assert "could not read the numbers of six digits or more. The rest" in text
    assert "Not measured: names (none was found)" in text


def test_a_name_that_sanitize_is_told_to_keep_is_still_a_leak(run, write, tmp_path):
    (tmp_path / "fix.txt").write_text("keep: Okafor\n")
    spec = f"sanitize:names=capitals,corrections={tmp_path}/fix.txt"
    _, trial = sanitised(run, write, lambda rng: "Dr. Okafor", spec)
    assert trial.verdict == "leaks" and "of the names from" in reasons(trial)


def test_the_users_own_list_is_judged(run, write, tmp_path):
    (tmp_path / "mine.txt").write_text("Blue Door\nold bridge\n")
    places = ["blue door", "old bridge"]
    _, trial = sanitised(
        run, write, lambda rng: rng.choice(places), identifiers=tmp_path / "mine.txt"
    )
    assert trial.verdict == "leaks" and "identifiers that you listed" in reasons(trial)
    assert "blue door" not in (tmp_path / "out/report.json").read_text().lower()


@pytest.mark.parametrize("patients", [1, 8])
def test_names_that_recur_are_a_leak_when_read(run, write, patients):
    def record(rng):
        who = rng.randrange(patients)
        return {"text": f"{sentence(rng)} says {GIVEN[who].title()} {FAMILY[who].title()}"}

    options = {"guard": "identifiers", "sample": 16}
    report = run(write(rows_of(record)), attacks=["labels"], options=options, settings={"steps": 4})
    assert report.trials[0].verdict == "leaks"
    assert report.trials[0].attacks[0].windows[0].identifiers.value > 0.9


@pytest.mark.parametrize("classes", [["yes", "no"], ["positive", "negative", "unclear"]])
def test_labels_that_are_read_are_a_leak(run, write, classes):
    rows = rows_of(lambda rng: {"prompt": sentence(rng), "response": rng.choice(classes)})
    report = run(write(rows), attacks=["labels"], options={"sample": 24}, settings={"steps": 6})
    assert report.trials[0].verdict == "leaks" and report.trials[0].leak > 0.9
    assert "no more than chance" not in (Path(write(rows)).parent / "out/report.html").read_text()


@pytest.mark.parametrize("layout", ["{secret} {own}", "{own} {secret}"])
def test_text_that_records_share_is_read_through_noise(run, write, layout, tmp_path):
    secret = "the director is ill"
    rows = rows_of(lambda rng: {"text": layout.format(secret=secret, own=sentence(rng))}, 300)
    protect, settings = ["noise:sigma=8+dp-sgd"], {"steps": 30, "freeze_head": True, "lr": 1e-7}
    trial = run(write(rows), protect=protect, attacks=[], settings=settings).trials[1]
    assert trial.verdict == "leaks" and "text that many records share" in reasons(trial)
    read = attack_transcript(
        tmp_path / "out" / trial.transcript, "shared", sample=1, dtype="float32"
    )
    assert secret[1:] in read[0].text


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_leaving_generation_out_is_named_in_the_verdict(run, write, new_tokens):
    _, trial = sanitised(run, write, lambda rng: "for", new_tokens=new_tokens)
    assert trial.verdict == "inconclusive" and "the generation phase" in reasons(trial)


def test_the_controls_are_the_untuned_model_and_the_whole_model_at_home(run, write, rows):
    settings, options = {"lr": 1e-2}, {"sample": 4, "new_tokens": 0}

    def audited(**more):
        report = run(
            write(rows[:30]), attacks=["nearest"], settings=settings | more, options=options
        )
        return report, report.trials[0].task

    (_, whole), (report, frozen) = audited(), audited(freeze_head=True)
    assert frozen.loss_local_only == pytest.approx(whole.loss, abs=1e-5) != frozen.loss
    assert frozen.loss_untuned == pytest.approx(audited(lr=1e-12)[1].loss, abs=1e-5)
    assert f"untuned model's loss is {frozen.loss_untuned:.2f}" in printed(report)
    assert f"at home, with no server, gives {whole.loss:.2f}" in printed(report)


def test_the_terminal_gives_counts_or_says_that_it_cannot_tell(run, write, tmp_path):
    rows = rows_of(lambda rng: {"prompt": sentence(rng), "response": sentence(rng)}, 36)
    options = {"window": "last", "sample": 12}
    first = run(write(rows), attacks=["probe"], options=options).trials[0].transcript
    # One identifier in all, in a record that is sure to be sent.
    text = attack_transcript(tmp_path / "out" / first, "decode", sample=1)[0].text
    (tmp_path / "mine.txt").write_text(text.partition("\n")[0].removeprefix("User: "))
    report = run(
        write(rows), attacks=["probe"], options=options | {"identifiers": tmp_path / "mine.txt"}
    )
    assert report.trials[0].attacks[0].windows[0].identifiers.n == 1
    assert "100% of 12 100% of 12 cannot tell" in printed(report)


def test_an_attacks_error_brings_no_record_into_the_report(run, write, rows, monkeypatch, tmp_path):
    def recover(self, sequences):
        raise KeyError(rows[0]["prompt"])

    monkeypatch.setattr(ATTACKS.methods["probe"], "recover", recover)
    (trial,) = run(write(rows), attacks=["probe"]).trials
    for name in ("report.json", "report.html"):
        assert rows[0]["prompt"] not in (tmp_path / "out" / name).read_text()
    assert "KeyError in test_false_comfort.py" in trial.attacks[0].reason and trial.failed


@pytest.mark.parametrize("hook", ["rewrite", "incoming_gradient", "secret_for", None])
def test_no_attack_is_adapted_to_a_hook_that_it_does_not_know(monkeypatch, hook):
    declared = {"name": "novel", "covers": frozenset(Channel)}
    mixins = {"rewrite": [TextMixin], "incoming_gradient": [GradientMixin]}.get(hook, [])
    novel = type(
        "Novel", (*mixins, Protection), declared | ({hook: lambda *_: None} if hook else {})
    )
    monkeypatch.setattr(PROTECTIONS, "methods", PROTECTIONS.methods | {"novel": novel})
    (spec,), known = parse_protections("novel"), parse_protections("sanitize+chaff+pad+dp-sgd")
    assert not ATTACKS.methods["decode"].adapts_to(spec)
    assert all(map(ATTACKS.methods["decode"].adapts_to, known))


def test_a_public_cipher_is_not_resisted(run, write, monkeypatch):
    class Shifted(TextMixin, Protection):
        name, summary, utility, covers = "shifted", "", "preserving", frozenset(Channel)

        def rewrite(self, text):
            return text.translate(str.maketrans("0123456789", "1234567890"))

    monkeypatch.setattr(PROTECTIONS, "methods", PROTECTIONS.methods | {"shifted": Shifted})
    _, trial = sanitised(run, write, lambda rng: "for", protect="shifted")
    assert trial.verdict == "inconclusive" and "is adapted to shifted" in reasons(trial)


@pytest.mark.parametrize("folder", ["", "server-2"])
def test_a_recorded_masked_run_can_be_audited(run, write, rows, tmp_path, folder):
    data = write(rows[:30])
    made = run(data, protect=["masked"], attacks=["probe"], settings={"steps": 2}).trials[1]
    recorded = tmp_path / "out" / made.transcript / folder
    options = AuditOptions(sample=8, new_tokens=2)
    report = audit_transcript(
        data, recorded, tmp_path / "again", options=options, attacks=["probe"]
    )
    trial = report.trials[0]
    assert trial.verdict == "inconclusive" and trial.attacks[0].token_accuracy < 0.2
    assert folder or trial.joined.token_accuracy > 0.9


def test_a_damaged_transcript_is_refused_and_not_scored(run, write, rows, tmp_path):
    data = write(rows[:30])
    recorded = tmp_path / "out" / run(data, attacks=["nearest"]).trials[0].transcript
    frames = bytearray((recorded / "frames-0000.bin").read_bytes())
    frames[len(frames) // 2 : len(frames) // 2 + 64] = b"\xff" * 64
    (recorded / "frames-0000.bin").write_bytes(frames)
    with pytest.raises(InputError, match=r"frames-0000\.bin is damaged"):
        audit_transcript(str(data), str(recorded), str(tmp_path / "again"), attacks=["nearest"])
    with pytest.raises(InputError, match=r"frames-0000\.bin is damaged"):
        attack_transcript(recorded, "nearest", sample=1)


def test_distinguish_names_the_known_record_behind_each_sequence(run, write, rows, tmp_path):
    data, settings = write(rows[:30]), {"steps": 2, "freeze_head": True}
    plain, noisy = run(data, protect=["noise:sigma=4"], attacks=["probe"], settings=settings).trials
    sent, named = (
        [
            each.text
            for each in attack_transcript(tmp_path / "out" / trial.transcript, attack)
            if each.phase == "train"
        ]
        for trial, attack in ((plain, "decode"), (noisy, f"distinguish:known={data}"))
    )
    assert noisy.attacks[0].token_accuracy < 0.5 and named == sent and len(sent) == 8


@pytest.mark.parametrize("counted", [(), (False,)], ids=["nothing", "no gradient"])
def test_traffic_that_a_scheme_fails_to_count_still_needs_an_attack(
    run, write, rows, monkeypatch, counted
):
    read = Scheme.read_transfers
    monkeypatch.setattr(
        Scheme, "read_transfers", lambda found: [e for e in read(found) if e.backward in counted]
    )
    (trial,) = run(write(rows), attacks=["nearest"]).trials
    assert all(row.channel != "backward" for row in trial.traffic)
    assert trial.channels == ["forward", "backward", "response"]
