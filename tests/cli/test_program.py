"""The `splitward` program as a whole: its output, its errors, its help and Ctrl-C."""

import json
import logging
import re
import signal
import subprocess
import sys
import threading
from importlib.metadata import version

import pytest
import typer

from splitward.cli.main import build_app, main
from splitward.data.reading import read_records, sample_path
from splitward.errors import InputError

HOSTILE = "a\x1b]0;title\x07\x9b2J\u202eb"
SPELLED = r"a\x1b]0;title\x07\x9b2J\u202eb"
OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
SAMPLE = str(sample_path())


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the program here, in an empty folder: its exit code, and all that it wrote."""
    log, handler = logging.getLogger("splitward"), signal.getsignal(signal.SIGINT)
    for owner, name in (
        (log, "handlers"),
        (log, "level"),
        (sys, "unraisablehook"),
        (threading, "excepthook"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    log.handlers = []
    monkeypatch.setenv("TQDM_DISABLE", "1")
    monkeypatch.delenv("SPLITWARD_TRACEBACK", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["splitward", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    yield run
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def run_doing(run, monkeypatch):
    """Run a command whose library calls `action`."""

    def run_doing(action):
        def simulate(*_):
            action()
            raise typer.Exit

        monkeypatch.setattr("splitward.overlay.simulation.simulate", simulate)
        return run("trickle")

    return run_doing


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "arguments",
    [
        ["identifiers", f"{HOSTILE}.csv"],
        ["identifiers", "--missed", HOSTILE],
        ["certs", HOSTILE, "--host", "localhost"],
        ["train", SAMPLE, "--out", "run", "--config", HOSTILE],
    ],
    ids=["error", "output", "folder", "config"],
)
def test_a_name_cannot_drive_the_terminal(run, arguments):
    _, output = run(*arguments)
    assert not OBEYED.search(output)
    assert SPELLED in output


def test_nor_can_a_library_or_a_log_line(run_doing):
    def speak():
        print(HOSTILE)
        sys.stderr.write(f"{HOSTILE}\n")
        logging.getLogger("splitward.any").warning("%s", HOSTILE)

    assert run_doing(speak) == (0, f"{SPELLED}\n" * 3)


def test_a_console_keeps_its_colours_and_passes_no_escape(run_doing, monkeypatch):
    from rich.text import Text

    from splitward.cli.console import Console

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, output = run_doing(lambda: Console().print(Text("\x1b[2J", "red"), "[link=x]y[/link]"))
    assert output == "\x1b[31m\\x1b[2J\x1b[0m [link=x]y[/link]\n"


def test_a_manifest_cannot_drive_the_terminal(run, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 1, HOSTILE: 1}))
    code, output = run("attack", tmp_path)
    assert code == 2
    assert not OBEYED.search(output)


def test_an_error_is_inert_in_python_too(tmp_path):
    with pytest.raises(InputError, match=re.escape(SPELLED)):
        next(read_records(tmp_path / HOSTILE))


def test_an_unexpected_error_quotes_nothing_unless_asked(run_doing, monkeypatch):
    code, output = run_doing(lambda: int("Okafor"))
    assert code == 1
    assert re.fullmatch(r"error: an unexpected ValueError at splitward/\S+:\d+\. .*\n", output)
    assert "Okafor" not in output
    monkeypatch.setenv("SPLITWARD_TRACEBACK", "1")
    assert "'Okafor'" in run_doing(lambda: int("Okafor"))[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("steps = " + "[" * 3000 + "]" * 3000, "200 levels"),
        ("steps = " + "[" * 201 + "]" * 201, "200 levels"),
        ("a." * 2000 + "a = 1", "200 levels"),
        ("steps = " + "7" * 5000, "4,300 digits"),
        ("steps = 0x" + "7" * 5000, "4,300 digits"),
        ("# " + "a" * 10**6, "1,000,000 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_a_config_file_has_limits(run, tmp_path, content, cause):
    (tmp_path / "a.toml").write_text(content)
    code, output = run("train", "absent.csv", "--out", "run", "--config", "a.toml")
    assert code == 2
    assert re.match(f"error: a.toml .*{cause}", output)


_WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None
from splitward.cli.main import main
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["splitward", *arguments]
    try:
        main()
    except SystemExit as ended:
        print(ended.code)
"""


def test_bad_flags_are_refused_without_pytorch(tmp_path):
    out, gone = ["--out", str(tmp_path / "out")], str(tmp_path / "gone")
    cases = [
        (["train", SAMPLE, "--out", SAMPLE], "is a file, where a folder is needed"),
        (["train", SAMPLE, "--out", f"{SAMPLE}/run"], "is a file, where a folder is needed"),
        (["train", f"{gone}.csv", *out], "gone.csv: no such file"),
        (["train", SAMPLE, *out, "--text-column", "note"], "no column 'note'"),
        (["train", SAMPLE, *out, "--protect", "noise:sigma"], "KEY=VALUE"),
        (["train", SAMPLE, *out, "--protect", "noise+"], "is not NAME"),
        (["train", SAMPLE, *out, "--protect", "noise+nois"], "no protection named 'nois'"),
        (["train", SAMPLE, *out, "--cut", "3"], "HEAD,TAIL"),
        (["train", SAMPLE, *out, "--device", "gpu"], "no device 'gpu'"),
        (["train", SAMPLE, *out, "--model", gone], "no model folder"),
        (["generate", gone, "Hello"], "gone: no such file or folder"),
        (["identifiers", f"{gone}.csv"], "gone.csv: no such file"),
        (["generate", str(tmp_path), "\udcff"], "not UTF-8"),
        (["trickle", "--megabits", "1e-320"], "megabits"),
        (["preview", "--model", gone], "no model folder"),
        (["membership", gone, SAMPLE, SAMPLE], "gone: no such file or folder"),
        (["swarm", "local", "--out", SAMPLE], "is a file"),
    ]
    done = python(_WITHOUT_TORCH, json.dumps([arguments for arguments, _ in cases]))
    assert done.stdout.split() == ["2"] * len(cases), done.stderr
    for line, (_, cause) in zip(done.stderr.splitlines(), cases, strict=True):
        assert cause in line
    assert not (tmp_path / "out").exists()


def test_the_names_read_without_pytorch_are_those_of_the_registries():
    from splitward.attacks.recovery import REGISTRY as ATTACKS
    from splitward.methods import declared_names
    from splitward.protections.stack import REGISTRY as PROTECTIONS

    assert declared_names("protection") == list(PROTECTIONS.methods)
    assert declared_names("attack") == list(ATTACKS.methods)


_INTERRUPTED_IMPORT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
module, manner = sys.argv[1:]

class Finaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if name != module:
            return None
        if manner == "finaliser":
            return Finaliser() and None
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if manner == "wrapped":
                raise ImportError("initialisation failed")
            raise

sys.meta_path.insert(0, Finder())
sys.argv = ["splitward", "methods"]
from splitward.cli.main import main
main()
"""


@pytest.mark.parametrize(
    ("module", "manner"),
    [
        ("typer", "plain"),
        ("pydantic", "wrapped"),
        ("pydantic", "finaliser"),
        ("torch._C", "wrapped"),
    ],
)
def test_ctrl_c_during_an_import_ends_the_program_quietly(module, manner):
    done = python(_INTERRUPTED_IMPORT, module, manner)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


def test_version(run):
    assert run("--version") == (0, f"splitward {version('splitward')}\n")


def test_help_is_in_plain_words(run):
    commands = typer.main.get_command(build_app()).commands
    pages = [[], *([name] for name in commands)]
    pages += [["swarm", name] for name in commands["swarm"].commands]
    for page in pages:
        code, output = run(*page, "--help")
        assert code == 0
        assert "<bool>" not in output
        assert not re.search(r"\[default:[\s│]+\(", output)
    assert "[default: 8]" in run("train", "--help")[1]


def test_the_user_reviews_the_replacements_corrects_them_and_previews(run, tmp_path, tiny_folder):
    (tmp_path / "a.txt").write_text("Give Ada the <b>Tylenol</b> now\nask zqyxw for it\n")
    looking = "identifiers", "a.txt", "--names", "capitals"
    assert run(*looking)[0] == 0
    page = tmp_path / "identifiers.html"
    suspect, replaced = page.read_text().split("<h2>Replaced")
    assert "<mark>zqyxw</mark>" in suspect and "&lt;b&gt;<mark>Tylenol</mark>" in replaced
    corrections = "--corrections", "fix.txt", "--replace", "zqyxw", "--keep-word", "tylenol"
    assert run(*looking, *corrections)[0] == 0
    assert "<mark>Tylenol" not in page.read_text().split("<h2>Replaced")[1]
    assert {each.stat().st_mode & 0o077 for each in (page, tmp_path / "fix.txt")} == {0}
    spec = "sanitize:names=capitals,corrections=fix.txt"
    code, sent = run("preview", "a.txt", "--model", tiny_folder, "--protect", spec, "--json")
    assert code == 0 and set(re.findall("Ada|Tylenol|zqyxw", sent)) == {"Tylenol"}
    for mistake in (("--out", "a.txt"), ("--corrections", "a.txt", "--replace", "x")):
        assert run(*looking, *mistake)[0] == 2
    assert (tmp_path / "a.txt").read_text().endswith("for it\n")


def test_one_of_a_thing_is_singular(run, tmp_path, tiny_folder):
    (tmp_path / "a.txt").write_text("write to ada@example.com")
    assert "Found 1 identifier in 1 record." in run("identifiers", "a.txt")[1]
    code, output = run("train", "a.txt", "--out", "run", "--model", tiny_folder, "--steps", 1)
    assert code == 0
    assert "1 step: run/adapter" in output
