"""Damage to a run, a swarm or an audit's folder is named, and costs no good work."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch
from hypothesis import event, given
from hypothesis import strategies as st
from released.making import Interrupted, answer, audit, train
from storage.making import contents, swarm

from splitward import InputError
from splitward.auditing.folder import AuditFolder, ScoredTrial
from splitward.report.format import Report, TrialScores

pytestmark = pytest.mark.usefixtures("reset")
CHECKPOINT, WEIGHTS = "checkpoint.safetensors", "adapter/adapter_model.safetensors"
both_formats = pytest.mark.parametrize("age", ["", "new/"])


def overwrite(path, at, content):
    with Path(path).open("r+b") as file:
        file.seek(at, 0 if at >= 0 else 2)
        file.write(content)


def halve(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size // 2])


def refused(call, folder, name, *more):
    before = contents(folder)
    with pytest.raises(InputError, match=name):
        call(folder, *more)
    assert contents(folder) == before


@both_formats
@pytest.mark.parametrize("call", [train, answer])
def test_a_zeroed_block_in_a_checkpoint_is_refused(call, age):
    overwrite(f"{age}interrupted/{CHECKPOINT}", -4096, bytes(4096))
    refused(call, f"{age}interrupted", f"{CHECKPOINT} is damaged")


@pytest.mark.parametrize("name", ["ends/adam.mean", "trunk/adam.square"])
def test_a_zeroed_moment_shows_in_format_1(name):
    state = safetensors.torch.load(Path("interrupted", CHECKPOINT).read_bytes())
    state[name][64:160] = 0
    safetensors.torch.save_file(state, Path("interrupted", CHECKPOINT), {"format": "1"})
    refused(train, "interrupted", f"{CHECKPOINT} is damaged")


@pytest.mark.parametrize("call", [train, answer])
def test_another_runs_checkpoint_is_refused(call):
    for other in ("finished", "new/finished"):
        shutil.copy(Path(other, CHECKPOINT), "new/interrupted")
        refused(call, "new/interrupted", "not of the run")


def test_a_damaged_later_checkpoint_leaves_the_good_one():
    later = Path(shutil.copy(f"new/interrupted/{CHECKPOINT}", "later"))
    overwrite(later := later.rename("new/interrupted/checkpoint-unchecked.safetensors"), -9, b"xx")
    refused(train, "new/interrupted", "unchecked.* go on from the other checkpoint")
    later.unlink()
    train("new/interrupted", stop=1)
    assert contents("new/interrupted")[WEIGHTS] == contents("new/finished")[WEIGHTS]


@both_formats
def test_a_wrong_key_is_named_by_train_and_generate(age):
    Path(f"{age}sanitize/secret.key").write_bytes(bytes(32))
    refused(train, f"{age}sanitize", "secret.key", "sanitize")
    refused(answer, f"{age}sanitize", "secret.key")


def test_a_run_of_format_1_knows_its_key_from_its_next_checkpoint():
    train("interrupted")
    Path("interrupted/secret.key").write_bytes(bytes(32))
    refused(answer, "interrupted", "secret.key is damaged")


@pytest.mark.parametrize("call", [train, answer])
def test_a_changed_setting_in_run_json_is_damage(call):
    path = Path("new/interrupted/run.json")
    whole = path.read_text()
    path.write_text(whole.replace('"alpha": 16', '"alpha": 17'))
    refused(call, "new/interrupted", "run.json is damaged")
    with safetensors.safe_open(f"new/interrupted/{CHECKPOINT}", "pt") as file:
        assert file.metadata()["run"] == whole


@both_formats
@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "result.json", WEIGHTS, "adapter/adapter_config.json"]
)
def test_a_cut_file_is_named_and_moving_it_away_loses_no_training(name, age, caplog):
    folder, path = f"{age}finished", Path(f"{age}finished", name)
    expected = train(folder), answer(folder), contents(folder)[WEIGHTS]
    halve(path)
    refused(train, folder, f"{name} is damaged")
    assert answer(folder) == expected[1]
    assert f"{name} is damaged" in caplog.text
    path.unlink()
    if not age and name in (WEIGHTS, "result.json"):
        # Format 1 lists no files, and another version of PEFT writes another configuration.
        Path(folder, "adapter/adapter_config.json").unlink()
    assert (train(folder, stop=4), answer(folder), contents(folder)[WEIGHTS]) == expected


@pytest.mark.parametrize("call", [train, answer])
@pytest.mark.parametrize("name", [CHECKPOINT, WEIGHTS])
def test_in_format_1_the_adapter_and_the_checkpoint_check_each_other(name, call):
    overwrite(f"finished/{name}", -8, b"\x01")
    refused(call, "finished", f"{name}.* different weights|{name} hold different")


@both_formats
@pytest.mark.parametrize("tail", [b'{"step": 4, "lo', bytes(40)])
def test_a_torn_last_line_is_no_damage(tail, age, caplog):
    with Path(f"{age}interrupted/metrics.jsonl").open("ab") as file:
        file.write(tail)
    train(f"{age}interrupted", stop=1)
    lines = Path(f"{age}interrupted/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4]
    assert "metrics" not in caplog.text


@both_formats
def test_a_run_goes_on_through_kills_once_its_cut_metrics_are_moved_away(age):
    folder, path = f"{age}interrupted", Path(f"{age}interrupted/metrics.jsonl")
    halve(path)
    refused(train, folder, "metrics.jsonl is damaged")
    path.unlink()
    with suppress(Interrupted):
        train(folder, stop=3)
    assert train(folder, stop=1) == train(folder)
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [3, 4]


@both_formats
@pytest.mark.parametrize("name", ["weights.safetensors", "rounds.jsonl", "swarm.json"])
@pytest.mark.parametrize("harm", [halve, Path.unlink])
def test_a_swarm_names_a_cut_or_lost_file(harm, name, age):
    harm(Path(f"{age}swarm", name))
    refused(swarm, f"{age}swarm", name, 3)


def test_a_swarm_names_changed_weights():
    overwrite("new/swarm/weights.safetensors", -64, bytes(64))
    refused(swarm, "new/swarm", "weights.safetensors is damaged", 3)


@both_formats
def test_an_audit_names_its_cut_list_of_files(age):
    halve(f"{age}audit/.splitward-audit.json")
    refused(audit, f"{age}audit", "splitward-audit.json is damaged")


def test_a_damaged_trial_of_an_interrupted_audit_is_not_reported(caplog):
    trial = Report.model_validate_json(Path("new/audit/report.json").read_bytes()).trials[0]
    scores = TrialScores.model_validate(trial.model_dump())
    with (folder := AuditFolder(Path("again"))).claim("key", ["trial"]):
        folder.keep("trial", ScoredTrial(scores=scores))
        assert folder.load("trial").scores == scores
        path = Path("again/.unfinished/trial.json")
        path.write_text(path.read_text().replace("nearest", "nearesu"))
        assert folder.load("trial") is None
    assert "trial.json is damaged" in caplog.text


HARMS = st.tuples(
    st.sampled_from(["flip", "flip", "zero", "cut", "swap", "delete"]),
    *(st.integers(0, 2**20) for _ in range(3)),
)


def harm(folder, kind, which, where, how):
    """Gives the names of the files that it changed."""
    before = contents(folder)
    names = sorted(before)
    name, other = names[which % len(names)], names[how % len(names)]
    content, at = bytearray(before[name]), where % len(before[name])
    if kind == "flip":
        content[at] ^= 1 << how % 8
    elif kind == "zero":
        content[at : at + 2 ** (how % 13)] = bytes(len(content[at : at + 2 ** (how % 13)]))
    elif kind == "cut":
        del content[at:]
    elif kind == "swap":
        content = before[other]
        Path(folder, other).write_bytes(before[name])
    Path(folder, name).write_bytes(content)
    if kind == "delete":
        Path(folder, name).unlink()
    after = contents(folder)
    return [Path(name).name for name in names if before[name] != after.get(name)]


def outcome(call, folder):
    """What `call` gives, or its refusal, which must have changed nothing."""
    before = contents(folder)
    try:
        return call(folder)
    except InputError as error:
        assert contents(folder) == before
        return error


def finish(folder):
    trained, files = train(folder, "sanitize" if "sanitize" in folder else "none"), contents(folder)
    lines = [json.loads(line) for line in files.get("metrics.jsonl", b"").splitlines()]
    return trained, files[WEIGHTS], {line.get("step"): line.get("loss") for line in lines}


def test_any_harm_to_a_run_gives_the_same_result_or_names_the_file(reset):
    folders = ["new/finished", "new/interrupted", "new/sanitize"]
    expected = {folder: (answer(folder), finish(folder)) for folder in folders}

    @given(st.sampled_from([*folders, "finished", "interrupted", "sanitize"]), HARMS)
    def check(folder, how):
        reset(folder)
        harmed = harm(folder, *how)
        text, done = outcome(answer, folder), outcome(finish, folder)
        event(f"sealed: {folder in folders}, refused by train: {isinstance(done, InputError)}")
        if folder not in folders:
            return  # Format 1 cannot show every change. It must only give no traceback.
        for found in (text, done):
            if isinstance(found, InputError):
                assert any(name in str(found) for name in harmed)
        assert isinstance(text, InputError) or text == expected[folder][0]
        if not isinstance(done, InputError):
            trained, weights, losses = expected[folder][1]
            lost = how[0] == "delete" and harmed == ["metrics.jsonl"]
            if lost and folder != "new/finished":  # The first line held this figure.
                trained = trained.model_copy(update={"eval_loss_before": None})
            assert done[:2] == (trained, weights)
            assert done[2].items() <= losses.items() if lost else done[2] == losses

    check()


def test_any_harm_to_a_swarm_gives_the_same_result_or_names_the_file(reset):
    def again(folder):
        return swarm(folder, rounds=2, alone=True), contents(folder)[WEIGHTS]

    expected = again("new/swarm")

    @given(HARMS)
    def check(how):
        reset("new/swarm")
        harmed = harm("new/swarm", *how)
        if isinstance(found := outcome(again, "new/swarm"), InputError):
            assert any(name in str(found) for name in harmed)
        else:
            assert found == expected

    check()


@given(HARMS)
def test_any_harm_to_an_audit_is_named_before_it_is_replaced(reset, how):
    def claim(folder):
        with AuditFolder(Path(folder)).claim("key", ["1-none-cut-1-1"]):
            pass

    reset("new/audit")
    harmed = harm("new/audit", *how)
    if found := outcome(claim, "new/audit"):
        assert any(name in str(found) for name in harmed)
    else:
        assert how[0] == "delete" or not harmed
