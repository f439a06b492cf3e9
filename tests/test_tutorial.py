"""The tutorial's commands, and the guides' Python, work as they are printed."""

import csv
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from tiny import save_model
from typer.testing import CliRunner

from splitward.cli.main import build_app
from splitward.data.reading import read_records, sample_path
from splitward.settings import DEFAULT_MODEL
from splitward.terminal import escape_controls

ROOT = Path(__file__).parents[1]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def code_blocks(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", (ROOT / "docs" / page).read_text())


@pytest.fixture
def clone(tmp_path):
    """A reader's clone. Where the tutorial works, a tiny model has the default model's name."""
    (tmp_path / "src").symlink_to(ROOT / "src")
    model = save_model(tmp_path / "runs/tutorial" / DEFAULT_MODEL, initializer_range=0.1)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


@contextmanager
def second_terminal(arguments):
    command = [sys.executable, "-m", "splitward", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "listening on" in server.stdout.readline()
            yield
        finally:
            server.terminate()


def download(shared, path, url):
    """In place of curl: the shortest records of the same set, under the same columns."""
    name, count = {"TrainingSet.csv": ("train", 64), "ValidationSet.csv": ("valid", 8)}[
        url.rpartition("-")[2]
    ]
    pairs = (record.texts for record in read_records(shared / f"data/mts_dialog_{name}.jsonl"))
    shortest = sorted(dict(pairs).items(), key=lambda pair: len("".join(pair)))[:count]
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerow(["ID", "section_header", "section_text", "dialogue"])
        csv.writer(file).writerows([n, "CC", note, text] for n, (text, note) in enumerate(shortest))
    return [text for text, _ in shortest]


def test_the_tutorial_goes_from_a_file_to_a_deployed_model(clone, shared, monkeypatch, capsys):
    install, *steps, (language, deploy) = code_blocks("tutorial.md")
    assert install[1].startswith("make install") and language == "python"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    script = "".join(block for _, block in steps).replace("\\\n", "").replace("50051", port)
    # A random model has more to learn than a pretrained one.
    script = script.replace("--lr 1e-3", "--lr 1e-2")
    monkeypatch.chdir(clone)
    printed, dialogues = {}, {}
    with ExitStack() as servers:
        for program, *arguments in map(shlex.split, script.splitlines()):
            if program == "cd":
                monkeypatch.chdir(*arguments)
            elif program == "curl":
                dialogues[arguments[1]] = download(shared, *arguments[1:])
            elif program != "splitward":
                subprocess.run([program, *arguments], check=True)
            elif arguments[0] == "serve":
                servers.enter_context(second_terminal(arguments))
            else:
                if arguments[0] == "eval":
                    servers.close()  # As the page tells the reader to.
                # In this process, since importing PyTorch for each command would double the time.
                result = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
                assert result.exit_code == 0, result.output
                printed.setdefault(arguments[0], result.stdout)
    exec(deploy, stock := {})

    assert "RECOMMENDED: At home" in printed["plan"]
    assert "LEAKS" in printed["audit"] and Path("audit/recovered.html").is_file()
    assert any(text.splitlines()[0].strip() in printed["attack"] for text in dialogues["train.csv"])
    least_gain = re.search(r"(?m)^Loss .*\((\S+) to \S+\)$", printed["eval"])[1]
    assert float(least_gain) > 0
    assert escape_controls(capsys.readouterr().out) == printed["generate"]
    model, tokenizer, stopped = stock["model"], stock["tokenizer"], 0
    for row in map(json.loads, Path("notes.jsonl").read_bytes().splitlines()):
        chat = [{"role": "user", "content": row["dialogue"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**ids, max_new_tokens=48)[0, ids["input_ids"].shape[1] :]
        assert tokenizer.decode(output).removesuffix("<|end|>") == row["answer"]
        stopped += 1 < len(output) < 48
    assert stopped > 0


def test_the_python_guide_trains_and_answers(clone, monkeypatch):
    monkeypatch.chdir(clone / "runs/tutorial")
    shutil.copy(sample_path(), "visits.jsonl")
    exec(code_blocks("guides/python.md")[0][1], {})
    assert Path("runs/visits/adapter/adapter_model.safetensors").is_file()


def test_the_guide_to_hidden_states_reads_its_sentence_back(clone, monkeypatch, capsys):
    monkeypatch.chdir(clone / "runs/tutorial")
    exec(code_blocks("guides/hidden-states.md")[0][1], {})
    assert "My PIN is 4417." in capsys.readouterr().out
    assert Path("states.safetensors").is_file()
