"""`generate` prompts and stops as the run was trained, and answers a file resumably."""

import json
import stat
from pathlib import Path

import pytest
from tiny import save_model
from typer.testing import CliRunner

import splitward
from splitward import Columns, InputError, Sampling
from splitward.cli.main import build_app
from splitward.errors import LinkError
from splitward.training.session import Session
from splitward.wire.transcript import Transcript

QUESTIONS = [
    "Open?",
    "When is the clinic open on Sunday?",
    "Где?",
    "a" * 90,
    "Why",
    "<|end|> x",
    "Who?",
]
DRAWN = Sampling(max_new_tokens=10, temperature=1, seed=5)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def ask(run, prompt, **options):
    return "".join(splitward.generate(run, prompt, **{"max_new_tokens": 30} | options))


def memorise(folder, rows, **columns):
    model = str(save_model(folder / "base", num_hidden_layers=3))
    settings = splitward.TrainSettings(
        model=model, full=True, steps=60, batch_size=len(rows), lr=3e-3, dtype="float32"
    )
    data = write(folder / "data.jsonl", rows)
    splitward.train(data, folder / "run", settings=settings, columns=Columns(**columns))
    return folder / "run"


@pytest.fixture
def questions(tmp_path):
    rows = [{"id": index, "prompt": text} for index, text in enumerate(QUESTIONS)]
    return write(tmp_path / "questions.jsonl", rows)


@pytest.fixture
def run(fit, tmp_path):
    fit()
    return tmp_path / "run"


def test_an_answer_keeps_its_indent_and_ends_at_a_stop_string(tmp_path):
    run = memorise(tmp_path, [{"prompt": "def one():", "response": "    x = 1; return x"}])
    assert ask(run, "def one():") == "    x = 1; return x"
    assert ask(run, "def one():", stop=["; ret", "zzz"]) == "    x = 1"
    assert ask(run, "def one():", stop=["return xy"]) == "    x = 1; return x"
    splitward.generate_file(
        run, tmp_path / "data.jsonl", out := tmp_path / "out.jsonl", sampling=Sampling(stop=["="])
    )
    assert read(out)[0]["answer"] == "    x "


def test_a_run_on_plain_text_is_prompted_with_no_template(tmp_path):
    run = memorise(tmp_path, [{"text": "Q: open? A: until five"}])
    assert ask(run, "Q: open? A:") == " until five"


def test_a_prompt_gets_the_runs_system_message_and_template(tmp_path, monkeypatch, tiny_checkpoint):
    rows, sent, generate = [{"q": "open", "a": "Yes."}], [], Session.generate
    run = memorise(tmp_path, rows, system="Be brief.", template="Is it {q}?", response="a")
    monkeypatch.setattr(Session, "generate", lambda *a, **k: sent.extend(a[1]) or generate(*a, **k))
    assert ask(run, "open") == "Yes."
    splitward.generate_file(run, write(tmp_path / "in.jsonl", [{"q": "open"}]), tmp_path / "out")
    assert read(tmp_path / "out") == [{"q": "open", "answer": "Yes."}]
    (lines := tmp_path / "in.txt").write_text("open\n")
    splitward.generate_file(run, lines, tmp_path / "lines")
    assert sent[0] == sent[1] == sent[2]
    assert "Be brief.\nUser: Is it open?" in tiny_checkpoint.tokenizer.decode(sent[0].ids)


def test_a_file_gets_the_answers_of_single_prompts_by_any_batch_or_route(
    run, questions, tmp_path, remote
):
    expected = [ask(run, text, max_new_tokens=10) for text in QUESTIONS]
    for name, flags in {
        "home": [],
        "served": [
            "--batch-size=3",
            "--server",
            *remote.server,
            "--certs",
            remote.certs,
            "--trust-server",
        ],
    }.items():
        command = ["generate", run, "--input", questions, "--out", out := tmp_path / name, *flags]
        result = CliRunner().invoke(build_app(), [*map(str, command), "--max-new-tokens=10"])
        assert result.exit_code == 0, result.output
        assert read(out) == [
            row | {"answer": a} for row, a in zip(read(questions), expected, strict=True)
        ]
        assert stat.S_IMODE(out.stat().st_mode) == 0o600


def test_a_file_cut_anywhere_is_finished_to_the_same_bytes(run, questions, tmp_path, monkeypatch):
    out, sizes, generate = tmp_path / "out.jsonl", [], Session.generate
    monkeypatch.setattr(
        Session, "generate", lambda *a, **k: sizes.append(len(a[1])) or generate(*a, **k)
    )
    splitward.generate_file(run, questions, out, sampling=DRAWN, batch_size=3)
    whole = out.read_bytes()
    four = len(b"".join(whole.splitlines(keepends=True)[:4]))
    assert len({row["answer"] for row in read(out)}) == len(QUESTIONS)
    for kept, batches in [
        (whole[:5], [3, 3, 1]),
        (whole[:four] + b"\0" * 9, [3, 1]),
        (whole[:-3], [1]),
        (whole, []),
    ]:
        out.write_bytes(kept)
        sizes.clear()
        assert splitward.generate_file(run, questions, out, sampling=DRAWN, batch_size=3) == 7
        assert (out.read_bytes(), sizes) == (whole, batches)


def test_nothing_but_its_own_answers_is_added_to(run, questions, tmp_path):
    splitward.generate_file(run, questions, out := tmp_path / "out.jsonl", sampling=DRAWN)
    (notes := tmp_path / "notes.txt").write_text("my notes")
    for path, reason in [(out, "other options"), (notes, "left as it is"), (questions, "left as")]:
        before = path.read_bytes()
        with pytest.raises(InputError, match=reason):
            splitward.generate_file(run, questions, path)
        assert path.read_bytes() == before
    with pytest.raises(InputError, match="JSON Lines"):
        splitward.generate_file(run, questions, tmp_path / "out.csv")


def test_a_records_own_answer_and_numbers_are_kept(run, tmp_path):
    (data := tmp_path / "in.jsonl").write_text('{"question": "Two?", "answer": "4", "w": [1.5]}\n')
    splitward.generate_file(run, data, tmp_path / "out", sampling=Sampling(max_new_tokens=30))
    expected = {"question": "Two?", "original_answer": "4", "w": [1.5], "answer": ask(run, "Two?")}
    assert read(tmp_path / "out") == [expected]


def test_a_prompt_that_is_too_long_is_named_before_anything_is_sent(
    run, tmp_path, remote, received
):
    data = write(tmp_path / "in.jsonl", [{"prompt": "Hi"}, {"prompt": "a" * 3000}])
    with pytest.raises(InputError, match="record 2: the prompt leaves no room"):
        splitward.generate_file(run, data, tmp_path / "out", remote=remote)
    assert not received and not Path(tmp_path, "out").exists()


def test_a_broken_link_changes_no_answer(run, questions, tmp_path, remote, monkeypatch):
    splitward.generate_file(run, questions, tmp_path / "home", sampling=DRAWN)
    announce, breaks = Session._announce, [4, 2]

    def flaky(self, crossing):
        if breaks and crossing.part == breaks[-1]:
            raise LinkError(f"broke in round {breaks.pop()}")
        announce(self, crossing)

    monkeypatch.setattr(Session, "_announce", flaky)
    splitward.generate_file(run, questions, tmp_path / "served", sampling=DRAWN, remote=remote)
    assert not breaks and read(tmp_path / "served") == read(tmp_path / "home")


def test_under_padding_the_batches_show_no_length(fit, tmp_path, remote, monkeypatch):
    monkeypatch.setattr("splitward.client.answering._ON_A_CPU", (32, 110))
    fit(protect="pad:tokens=48,tick_ms=0")
    patterns = []
    for length in (1, 25):
        data = write(tmp_path / "in.jsonl", [{"prompt": "a" * length}] * 3)
        through = remote.model_copy(update={"record": tmp_path / f"record-{length}"})
        splitward.generate_file(
            tmp_path / "run",
            data,
            tmp_path / f"out-{length}",
            remote=through,
            sampling=Sampling(max_new_tokens=2),
        )
        patterns.append([each.request.size for each in Transcript(through.record).exchanges])
    assert patterns[0] == patterns[1]


def test_to_a_run_on_conversations_a_text_column_is_a_users_message(run, tmp_path):
    splitward.generate_file(run, write(tmp_path / "in.jsonl", [{"text": "Two?"}]), tmp_path / "out")
    assert read(tmp_path / "out")[0]["answer"] == ask(run, "Two?", max_new_tokens=128)


@pytest.mark.parametrize(("caches", "batches"), [(2**31, [40]), (1, [32, 40])])
def test_a_cpu_takes_more_prompts_while_their_caches_are_small(
    caches, batches, fit, tmp_path, monkeypatch
):
    monkeypatch.setattr("splitward.client.answering._SMALL_CACHES", caches)
    fit(settings={"steps": 1})
    data, done = write(tmp_path / "in.jsonl", [{"prompt": "a"}] * 40), []
    splitward.generate_file(
        tmp_path / "run",
        data,
        tmp_path / "out.jsonl",
        sampling=splitward.Sampling(max_new_tokens=1),
        progress=lambda count, _: done.append(count),
    )
    assert done == batches
