import json
import re
import shutil

import pytest
from rigs import new_session, record_run
from safetensors.torch import load, save

import splitward
from splitward.client.answering import load_run
from splitward.data.encoding import encode
from splitward.data.records import Record, Turn
from splitward.protections.sanitize.detection import Detector
from splitward.storage import read_json, write_json

TEXT = "Ada Lowe of falcon, card 4111 1111 1111 1111"


def test_neither_identifiers_nor_the_list_nor_the_key_reach_the_server(tiny_checkpoint, tmp_path):
    terms = tmp_path / "staff.txt"
    terms.write_text("Falcon\r\n", encoding="utf-8-sig")
    spec = f"sanitize:names=lists,terms={terms}"
    (protection,) = new_session(tiny_checkpoint, spec).protections
    record = Record.pair(TEXT, "Thanks, Ada").map_text(protection.rewrite)
    examples = encode([record], tiny_checkpoint.tokenizer, 256).examples
    _, sent = record_run(tiny_checkpoint, examples, tmp_path / "run", spec, steps=1, batch_size=1)
    perfect_guess = tiny_checkpoint.tokenizer.decode(sent[0].ids)
    assert not [value for value in ("Ada", "Lowe", "falcon", "1111") if value in perfect_guess]
    assert TEXT in protection.restore(perfect_guess)
    recorded = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))
    assert b"sanitize" in recorded
    assert b"staff" not in recorded and protection.context.secret.key not in recorded


def test_a_later_process_has_the_list_and_the_stand_ins_of_training(tiny_checkpoint, tmp_path):
    (tmp_path / "staff.txt").write_text("falcon")
    first = new_session(tiny_checkpoint, f"sanitize:names=lists,terms={tmp_path}/staff.txt")._model
    later = new_session(tiny_checkpoint, "sanitize:names=lists")._model
    sent = first.protections.rewrite(TEXT)
    later.load_state_dict(load(save(first.state_dict())))
    assert later.protections.restore(sent) == TEXT
    assert later.protections.rewrite(TEXT) == sent


SPEC = "sanitize:names=capitals"


def fit(tiny_folder, tmp_path, rows, protect=SPEC, **more):
    (data := tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = splitward.TrainSettings(model=str(tiny_folder), steps=2, batch_size=1)
    return splitward.train(data, tmp_path / "run", settings=settings, protect=protect, **more)


def answerer(tmp_path):
    return load_run(tmp_path / "run", splitward.Remote(), None, (), None, "cpu", None)


ROWS = [{"prompt": "Is it Dr. Okafor?", "response": "yes, okafor " + "is in. " * 60}]


def test_a_prompt_gets_the_runs_decisions_and_fresh_detection(tiny_folder, tmp_path):
    fit(tiny_folder, tmp_path, ROWS)  # It is so long that the run opens its session twice.
    shutil.rmtree(tmp_path / "run/survey")
    later = answerer(tmp_path)
    asked = "okafor saw Mr. Lindqvist, aged 61, on 3 May 2021"
    prompt = later.encode(Record(turns=(Turn("user", asked),)))
    text = later.tokenizer.decode(prompt.ids)
    assert not re.search("okafor|Lindqvist|61|May|2021", text)
    assert asked in prompt.restore(text)


def test_a_run_resumes_without_its_detector(tiny_folder, tmp_path, monkeypatch):
    def interrupt(progress):
        if progress.result.step == 2:
            raise KeyError

    options = splitward.RunOptions(checkpoint_every=1)
    with pytest.raises(KeyError):
        fit(tiny_folder, tmp_path, ROWS, options=options, progress=interrupt)
    assert (tmp_path / "run/survey/0.json").stat().st_mode & 0o077 == 0
    monkeypatch.setattr(Detector, "find_all", None)
    assert fit(tiny_folder, tmp_path, ROWS, options=options).steps == 2


def test_a_run_with_made_up_words_keeps_them(tiny_folder, tmp_path):
    """Such a run has no survey, and its SPEC does not name the stand-ins that were the default."""
    fit(tiny_folder, tmp_path, ROWS, f"{SPEC},stand_ins=made-up")
    word, run = answerer(tmp_path).rewriter.rewrite("Dr. Okafor"), tmp_path / "run/run.json"
    write_json(run, read_json(run) | {"protect": SPEC})
    assert re.fullmatch(r"Dr. [A-Z]([aeiou][^aeiou]){4}", word)
    assert answerer(tmp_path).rewriter.restore(word) == "Dr. Okafor"
    assert answerer(tmp_path).rewriter.rewrite("Dr. Okafor") == word
    assert fit(tiny_folder, tmp_path, ROWS).steps == 2
