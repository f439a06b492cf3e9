"""The routes that `plan` prints: their commands run, and their counts are those of real runs."""

import json
import logging
import shlex
import shutil
import subprocess
from unittest.mock import Mock

import pytest
import torch
from tiny import save_model
from typer.testing import CliRunner

import splitward
from splitward import Columns, RouteOptions, RunOptions, TrainSettings, compare_routes
from splitward.cli.main import build_app
from splitward.client.estimates import machine
from splitward.data.reading import sample_path
from splitward.plan_file import Plan
from splitward.routes import data_sample
from splitward.routes.commands import train_command


def run(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def settings(tiny_folder):
    return TrainSettings(model=str(tiny_folder), steps=3, batch_size=2, dtype="float32")


@pytest.fixture
def steady(monkeypatch):
    """A machine of 0.1 TFLOP/s, in place of a timing."""
    speed = machine.MachineSpeed(workers=2, product=4e-11, activation=2e-9, copy=2e-10)
    monkeypatch.setattr(machine, "_time_block", lambda *_: speed)


def test_the_recommended_command_trains_the_run_that_was_costed(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(sample_path(), "my 'visits'.jsonl")
    flags = "--model", tiny_folder, "--steps", 3, "--system", "Say $HOME; it's fine", "--cut", "1,2"
    printed = run("plan", "my 'visits'.jsonl", *flags, "--minutes", 0, "--json")
    assert printed.exit_code == 0 and not (tmp_path / "plan").exists()
    found = json.loads(printed.stdout)
    home = found["routes"][0]
    assert (found["recommended"], home["name"], found["plan"]) == ("home", "home", None)

    assert run(*shlex.split(home["command"])[1:]).exit_code == 0
    stored = json.loads((tmp_path / "run/run.json").read_text())
    assert stored["columns"]["system"] == "Say $HOME; it's fine"
    assert stored["cut"] == {"head": 1, "tail": 2}
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert sum(line["tokens"] for line in lines) == home["estimate"]["tokens"]

    text = run("plan", "my 'visits'.jsonl", *flags, "--minutes", 0).stdout
    assert all(f"  {route['command']}\n" in text for route in found["routes"])
    assert "RECOMMENDED: At home" in text and "--link-mbps 100" in text


def test_every_command_has_only_flags_of_train(settings):
    known = run("train", "--help").stdout
    chosen = settings.model_copy(update={"wire_int8": True, "freeze_head": False})
    for route in compare_routes(None, settings=chosen).routes:
        flags = [word for word in shlex.split(route.command) if word.startswith("--")]
        assert "--wire-int8" in flags and "--freeze-head" not in flags
        assert [flag for flag in flags if flag[:14] not in known] == []


@pytest.mark.parametrize("text", ["a'b\"c `d` \\n", "two\nlines", "\x1b[2J\t'é\u202e\\", "--out"])
def test_a_shell_gives_back_the_users_text(text, tmp_path):
    columns = Columns(system=text, context=("a b", "c"))
    command = train_command(type(tmp_path)("-odd.csv"), columns, TrainSettings())
    assert "\x1b" not in command
    script = 'splitward() { printf "%s\\0" "$@"; }; ' + command
    words = subprocess.check_output(["bash", "-c", script]).decode().split("\0")
    assert words[:-3] == [
        *("train", "./-odd.csv", "--context-column", "a b", "--context-column", "c"),
        *("--system", text),
    ]


def test_a_plan_that_the_search_finds_gets_its_command(tiny_folder, tmp_path, monkeypatch):
    plan = Plan(
        model=str(tiny_folder), revision="", cut=splitward.Cut(head=1, tail=1), protect="noise",
        data="", repeats=1, guards="identifiers", budget=0.05, verdict="resisted",
    )  # fmt: skip
    plan.save(path := tmp_path / "plan.json")
    monkeypatch.setattr("splitward.auditing.planning.plan", lambda *_, **__: Mock(plan=plan))
    monkeypatch.setattr("splitward.auditing.plan_summary.print_plan", lambda *_: None)
    printed = run("plan", "--model", tiny_folder, "--out", tmp_path, "--max-leak", 0.05, "--json")
    found = json.loads(printed.stdout)
    route = next(each for each in found["routes"] if each["name"] == "plan")
    assert (printed.exit_code, found["plan"], route["obstacle"]) == (0, str(path), None)
    assert route["command"].endswith(f"--plan {path} --trust-server")
    assert route["command"] in printed.stderr and "identifiers" in route["hides"]


def test_no_search_meets_no_budget(tiny_folder):
    assert run("plan", "--model", tiny_folder, "--minutes", 0, "--max-leak", 0.1).exit_code == 3


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The configuration of a model of 6.5 billion weights, with no weights at all."""
    folder = save_model(tmp_path_factory.mktemp("large"))
    (folder / "model.safetensors").unlink()
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return TrainSettings(model=str(folder), dtype="float32", epochs=10, max_tokens=256)


def test_the_recommendation_follows_what_is_guarded_and_assumed(large, steady, monkeypatch):
    monkeypatch.setattr("splitward.model.compute.Compute.free_memory", lambda _: 2**37)

    def recommended(guard="text", **options):
        return compare_routes(None, settings=large, guard=guard, options=RouteOptions(**options))

    assert recommended(max_hours=1e4).recommended == "home"
    assert recommended().recommended == "attested"
    assert recommended("identifiers").recommended == "sanitize"
    near = recommended(link_mbps=1e5, round_trip_ms=0.1)
    assert near.recommended == "two-servers" and "Training at home takes" in near.reason
    slow = recommended(link_mbps=0.1)
    assert slow.recommended == "home" and "No route that hides the text keeps" in slow.reason


def test_a_model_that_does_not_fit_is_streamed_and_takes_longer(large, steady, monkeypatch):
    def home(free, last_blocks=None, **options):
        monkeypatch.setattr("splitward.model.compute.Compute.free_memory", lambda _: free * 2**30)
        settings = large.model_copy(update={"last_blocks": last_blocks})
        found = compare_routes(None, settings=settings, options=RouteOptions(**options))
        assert "--last-blocks" not in found.route("trusted").command
        return found.route("home")

    whole, small, capped = home(128), home(16), home(128, memory=8)
    assert [each.estimate.streams for each in (whole, small, capped)] == [False, True, True]
    assert small.obstacle is None and small.estimate.hours > 1.4 * whole.estimate.hours
    assert capped.estimate.memory_bytes == 8 * 2**30 and capped.command.endswith("--memory 8")
    assert "--memory 0.5" in home(128, memory=0.5).obstacle
    last = home(16, last_blocks=4)
    assert "--last-blocks 4" in last.command and last.estimate.hours < small.estimate.hours / 4


def test_an_opening_that_records_share_is_costed_once_at_home(large, steady):
    short, long = (
        compare_routes(None, settings=large.model_copy(update={"max_tokens": 2048}), columns=each)
        for each in (Columns(), Columns(system="Be brief. " * 80))
    )
    at_home, on_a_server = (
        long.route(name).estimate.hours / short.route(name).estimate.hours
        for name in ("home", "trusted")
    )
    assert 1 < at_home < 0.7 * on_a_server


def test_nothing_is_recommended_where_nothing_fits(large, steady, monkeypatch):
    monkeypatch.setattr("splitward.model.compute.Compute.free_memory", lambda _: 0)
    found = compare_routes(None, settings=large)
    assert found.recommended is None and all(route.obstacle for route in found.routes)


def test_two_servers_are_ruled_out_for_full_tuning(settings):
    found = compare_routes(None, settings=settings.model_copy(update={"full": True}))
    assert "--full" in found.route("two-servers").obstacle and not found.route("home").obstacle


def test_a_sample_stands_for_a_long_file_and_keeps_its_longest(tiny_folder, tmp_path, monkeypatch):
    # Sorted, so that the start of the file would not do.
    texts = ["a" * (20 + n // 10) for n in range(1000)]
    texts[500] = "b" * 700
    (data := tmp_path / "data.txt").write_text("\n".join(texts))
    settings = TrainSettings(model=str(tiny_folder))
    monkeypatch.setattr(data_sample, "SAMPLE", 200)
    found = compare_routes(data, settings=settings)
    assert (found.records, found.steps) == (1000, 250)
    assert found.route("home").estimate.tokens == pytest.approx(sum(map(len, texts)), rel=0.1)
    assert found.route("two-servers").estimate.tokens == 1000 * 768


def test_train_says_what_is_left_and_draws_no_random_number(settings, tmp_path, caplog):
    def stop(progress):
        if progress.result.step == 2:
            raise KeyboardInterrupt

    arguments = {"settings": settings, "options": RunOptions(checkpoint_every=1)}
    with caplog.at_level(logging.INFO, "splitward"):
        with pytest.raises(KeyboardInterrupt):
            splitward.train(sample_path(), tmp_path / "run", progress=stop, **arguments)
        splitward.train(sample_path(), tmp_path / "run", **arguments)
    said = [text.partition(" should take")[0] for text in caplog.messages if "should take" in text]
    assert said == ["3 steps", "1 more step"]

    before, cpu = torch.get_rng_state(), machine.Compute.choose("cpu", "float32")
    machine._time_block.cache_clear()
    assert machine.time_machine(cpu, 8, 64).tflops > 0
    assert torch.equal(before, torch.get_rng_state())
