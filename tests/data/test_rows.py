"""What a row means: which columns join the prompt, and what is trained, masked or left out."""

import csv
import json
import logging
import re
import threading
from dataclasses import replace

import pyarrow
import pytest
from pyarrow import parquet

from splitward.cli.console import show_notices
from splitward.cli.main import build_app
from splitward.data.reading import read_list, read_prompts, read_records
from splitward.data.records import Columns, Record, ToolCall, Turn
from splitward.errors import InputError
from splitward.plan_file import Fingerprint
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.marking import Marker
from splitward.protections.sanitize.sanitiser import Sanitiser


def user(text, **more):
    return {"role": "user", "content": text, **more}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat(*texts, tools=()):
    """Turns of a user and an assistant in turn. A leading ~ masks one."""
    turns = (
        Turn(("user", "assistant")[n % 2], text.lstrip("~"), trained=not text.startswith("~"))
        for n, text in enumerate(texts)
    )
    return Record(turns=tuple(turns), tools=tools)


def save(folder, kind, rows):
    path = folder / f"rows.{'csv' if kind == 'repr' else kind}"
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        spell = json.dumps if kind == "csv" else repr
        with path.open("w", newline="") as file:
            cells = ([v if isinstance(v, str) else spell(v) for v in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    return path


@pytest.fixture(params=["jsonl", "parquet", "csv", "repr"])
def anywhere(request, tmp_path):
    def read(*rows, **columns):
        return list(read_records(save(tmp_path, request.param, list(rows)), Columns(**columns)))

    return read


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level("INFO", "splitward")
    return lambda *rows, **named: list(
        read_records(save(tmp_path, "jsonl", rows), Columns(**named))
    )


@pytest.mark.parametrize(
    ("row", "columns", "prompt"),
    [
        ({"context": "c", "input": "q"}, {}, "q\n\nc"),
        ({"context": "c", "input": "i", "instruction": "q"}, {}, "q\n\ni\n\nc"),
        ({"ask": "q", "Context": "c"}, {"prompt": "ask", "response": "output"}, "q\n\nc"),
        ({"ask": "q", "context": "c"}, {"prompt": "ask", "ignore": ["context"]}, "q"),
        ({"question": "q", "ward": "w"}, {"context": ["ward"]}, "q\n\nw"),
        ({"options": ["x"], "article": "c", "question": "q"}, {}, 'q\n\nc\n\n["x"]'),
        ({"question": "q", "B": "y", "A": "x"}, {}, "q\n\nA: x\nB: y"),
        ({"Full name": "{n}", "n": 2}, {"template": "{{{full_name}}} has {n}"}, "{{n}} has 2"),
    ],
)
def test_what_joins_the_prompt(read, row, columns, prompt):
    assert read(row | {"output": "a"}, **columns) == [Record.pair(prompt, "a")]


@pytest.mark.parametrize(
    "answers",
    [
        {"text": ["ten", "10"], "answer_start": [0, 4]},
        [{"text": "ten", "answer_start": 0}],
        ["ten"],
    ],
)
def test_squad_trains_its_first_answer(anywhere, answers):
    row = {"context": "c", "question": "q", "answers": answers}
    assert anywhere(row) == anywhere(row, response="answers") == [Record.pair("q\n\nc", "ten")]


def test_the_parts_and_the_unused_columns_are_named(read, caplog):
    row = {"Question": "q", "Long_CoT": "SECRET", "Response": "a"}
    assert read(row, row, row | {"ward": "SECRET"}) == [Record.pair("q", "a")] * 3
    assert [line.partition(": ")[2] for line in caplog.messages] == [
        "prompt: Question; response: Response; unused: Long_CoT",
        "prompt: Question; response: Response; unused: Long_CoT, ward",
    ]
    assert read(row, reasoning="long_cot")[0].turns[1] == Turn("assistant", "a", "SECRET")


def test_a_history_is_exchanges_or_is_counted_as_unused(anywhere, caplog):
    caplog.set_level("INFO", "splitward")
    row = {"instruction": "c", "output": "d"}
    assert anywhere(row | {"history": [["a", "b"]]}) == [chat("a", "b", "c", "d")]
    assert anywhere(row | {"history": [user("a"), bot("b")]}) == [chat("a", "~b", "c", "d")]
    assert anywhere(row | {"history": "asthma"}) == [chat("c", "d")]
    assert "1 record with a history that is no list" in caplog.text


def test_text_beside_a_label_needs_a_choice(anywhere, tmp_path):
    row = {"text": "t", "Category": "c"}
    with pytest.raises(InputError, match=r"--response-column category.*--text-column text"):
        anywhere(row)
    assert list(read_list(next(tmp_path.iterdir()))) == ["t"]
    assert anywhere(row, prompt="text", response="category") == [Record.pair("t", "c")]
    assert anywhere(row, text="text") == anywhere({"text": "t", "url": "u"}) == [Record("t")]


@pytest.mark.parametrize("name", ["images", "Video", "audio_path"])
def test_media_is_refused_unless_it_is_empty_or_ignored(anywhere, name):
    row = {"messages": [user("q"), bot("a")], name: ["a.bin"]}
    with pytest.raises(InputError, match=f"--ignore-column {name.lower()}"):
        anywhere(row)
    assert anywhere(row, ignore=[name]) == anywhere(row | {name: []}) == [chat("q", "a")]


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}, {"masked": True}],
    ids=str,
)
def test_a_marked_turn_is_context_only(anywhere, mark, caplog):
    caplog.set_level("INFO", "splitward")
    turns = [user("a", **mark), bot("b", **mark), user("c"), bot("d")]
    assert anywhere({"messages": turns}, {"messages": turns[:2]}) == [chat("a", "~b", "c", "d")]
    assert "1 assistant turn masked" in caplog.text
    assert "1 record left out" in caplog.text


def test_a_turn_that_is_marked_in_part_is_refused(read):
    detail = [{"begin_offset": 0, "end_offset": 1, "train": each} for each in (True, False)]
    with pytest.raises(InputError, match="message 2 marks only some"):
        read({"messages": [user("q"), bot("abcd", train_detail=detail)]})


@pytest.mark.parametrize("name", ["label", "kto_tag", "train"])
@pytest.mark.parametrize(("bad", "good"), [(False, True), (0, 1)])
def test_a_record_marked_as_bad_is_left_out(anywhere, name, bad, good):
    rows = [
        {"prompt": "q", "completion": a, name: mark} for a, mark in [("no", bad), ("yes", good)]
    ]
    assert anywhere(*rows) == [Record.pair("q", "yes")]
    with pytest.raises(InputError, match="no records to use: 1 record left out"):
        anywhere(rows[0])


def test_a_verdict_is_on_the_last_answer(anywhere):
    row = {"messages": [user("a"), bot("b"), user("c"), bot("d")], "label": True}
    assert anywhere(row, row | {"label": False}) == [chat("a", "~b", "c", "d")]


def test_a_label_that_is_a_class_is_no_mark(anywhere):
    rows = [{"question": "q", "answer": str(n), "label": n, "weight": 9 * n} for n in range(3)]
    assert anywhere(*rows) == [Record.pair("q", answer) for answer in "012"]
    with pytest.raises(InputError, match=r"--mark-column label.*--ignore-column label"):
        anywhere(*rows[:2])
    assert anywhere(*rows[:2], mark="label") == [Record.pair("q", "1")]
    assert anywhere({"text": "t", "label": False}, prompt="text", response="label")


EARLIER = [user("a"), bot("b"), user("c")]
SHARE_GPT = [{"from": who, "value": v} for who, v in zip(["human", "gpt"] * 2, "abcd", strict=True)]
PREFERENCES = {
    "explicit": {"prompt": EARLIER, "chosen": [bot("d")], "rejected": [bot("x")]},
    "implicit": {"chosen": [*EARLIER, bot("d")], "rejected": [*EARLIER, bot("x")]},
    "repeated": {"prompt": "c", "chosen": [*EARLIER, bot("d")], "rejected": [*EARLIER, bot("x")]},
    "sharegpt": {"conversations": SHARE_GPT[:3], "chosen": SHARE_GPT[3], "rejected": SHARE_GPT[1]},
    "answered": {"messages": [*EARLIER, bot("d")], "chosen": "d", "rejected": "x"},
    "alpaca": {"instruction": "c", "history": [["a", "b"]], "chosen": "d", "rejected": "x"},
    "openai": {
        "input": {"messages": EARLIER},
        "preferred_output": [bot("d")],
        "non_preferred_output": [bot("x")],
    },
    "transcript": {
        name: f"\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: {answer}"
        for name, answer in [("chosen", "d"), ("rejected", "x")]
    },
    "beside": {"messages": EARLIER, "completion": "d", "label": True},
    "complete": {"messages": [user("a"), bot("b", weight=0), user("c"), bot("d")], "answer": "x"},
    "completion": {"prompt": EARLIER, "completion": [bot("d")]},
}


@pytest.mark.parametrize("layout", PREFERENCES)
def test_only_the_chosen_answer_is_trained(anywhere, layout):
    assert anywhere(PREFERENCES[layout]) == [chat("a", "~b", "c", "d")]


def test_a_preference_with_no_prompt_is_plain_text(read):
    assert read({"chosen": "Tin melts.", "rejected": "Tin burns."}) == [Record("Tin melts.")]


@pytest.mark.parametrize(
    "answer",
    ['[{"role": "nurse", "name": "x"}]', '{"from": "x", "value": 5}', json.dumps(EARLIER), "[1"],
)
def test_an_answer_that_only_resembles_messages_stays_text(anywhere, answer):
    assert anywhere({"prompt": "q", "response": answer}) == [Record.pair("q", answer)]


def test_a_list_that_numpy_printed_is_read_and_one_cut_short_is_refused(read):
    cell = "[{'content': 'q} {', 'role': 'user'}\n {'content': \"it's\", 'role': 'assistant'}]"
    assert read({"messages": cell}) == [chat("q} {", "it's")]
    answers = "{'text': array(['ten'], dtype=object), 'answer_start': array([3], dtype=int32)}"
    assert read({"question": "q", "answers": answers}) == [chat("q", "ten")]
    with pytest.raises(InputError, match="cut short"):
        read({"prompt": cell[:-9], "response": "a"})


@pytest.mark.parametrize(
    "message",
    [
        *(bot("a", **{key: "r"}) for key in ("reasoning_content", "thinking", "reasoning")),
        bot([{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]),
        bot([{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}]),
    ],
)
def test_reasoning_is_kept_apart(read, message):
    assert read({"messages": [user("q"), message]})[0].turns[1] == Turn("assistant", "a", "r")


CALL = {"name": "f", "arguments": {"n": 1}}


@pytest.mark.parametrize(
    "message",
    [
        bot(None, tool_calls=[{"type": "function", "function": CALL}]),
        bot(None, function_call=CALL | {"arguments": '{"n":1}'}),
        bot([{"type": "tool_use", "name": "f", "input": {"n": 1}}]),
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_tools_and_their_calls_keep_their_structure(read, message):
    turns = [user([{"type": "text", "text": "q"}]), message, {"role": "tool", "content": "2"}]
    (record,) = read({"messages": turns, "tools": '[{"name":"f"}]'})
    called = Turn("assistant", "", calls=(ToolCall("f", '{"n": 1}'),))
    assert record == Record("", (Turn("user", "q"), called, Turn("tool", "2")), ('{"name": "f"}',))
    assert record.flattened().texts == ('[{"name": "f"}]', "q", json.dumps(CALL), "2")


def test_parquet_adds_no_keys_to_calls_or_tools(anywhere):
    rows = [
        {
            "messages": [user("q"), bot(None, tool_calls=[{"name": "f", "arguments": {key: "x"}}])],
            "tools": [{"name": "f", "parameters": {key: "string"}}],
        }
        for key in ("item", "city")
    ]
    exported = pyarrow.Table.from_pylist(rows).to_pylist()  # as `datasets` writes JSON and CSV
    for row, record in zip(rows * 2, anywhere(*rows) + anywhere(*exported), strict=True):
        assert list(map(json.loads, record.tools)) == row["tools"]
        (call,) = row["messages"][1]["tool_calls"]
        assert json.loads(record.turns[1].calls[0].arguments) == call["arguments"]


def test_every_field_is_rewritten_searched_and_fingerprinted():
    call = ToolCall("x1", json.dumps({"x2": ["a\nx3", 4004]}), "x5")
    answer = Turn("assistant", "x6\nx7", "x8", (call,), parts=("x6", "x7"))
    record = Record("", (answer, Turn("tool", "x9", call_id="x10", name="x11")), ('{"x12": 1}',))
    assert {f"x{n}" for n in range(1, 13)} - set(map(str.strip, record.texts)) == {"x3", "x4"}
    hidden = record.map_text(lambda text: text.replace("x", "y").replace("4004", "[n]"))
    assert not any(f"x{n}" in repr(hidden) for n in range(10))
    assert json.loads(hidden.turns[0].calls[0].arguments) == {"y2": ["a\ny3", "[n]"]}

    changes = [{"trained": False}, {"reasoning": ""}, {"calls": ()}, {"parts": ()}, {}]
    others = [replace(record, turns=(replace(answer, **each), record.turns[1])) for each in changes]
    others += [replace(record, tools=()), chat("q", "a"), chat("q", "~a")]
    assert len({Fingerprint([each]).hex() for each in others}) == len(others)


def test_sanitize_finds_the_names_in_a_call_and_keeps_its_json_valid():
    arguments = {
        "to": ["Odalys"],
        "Bram": 50000,
        "body": "thanks,\nIlse Verhagen\nilse@example.org",
    }
    turn = Turn("assistant", "", calls=(ToolCall("send", json.dumps(arguments)),))
    sanitiser = Sanitiser(bytes(32), Marker(Detector()))
    (call,) = sanitiser.rewrite_record(Record(turns=(turn,)))[0].turns[0].calls
    assert not re.search("odalys|bram|ilse|verhagen|50000", call.arguments, re.I)
    assert json.loads(call.arguments)["body"].count("\n") == 2


def test_a_system_message_comes_before_the_records_own(read):
    rows = {"prompt": "q", "response": "a"}, {"system": "own", "messages": [user("q"), bot("a")]}
    found = read(*rows, system="Be brief.")
    assert [record.turns[0].content for record in found] == ["Be brief.", "Be brief.\n\nown"]
    with pytest.raises(InputError, match="no place for --system"):
        read({"text": "t"}, system="Be brief.")


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_prompts_are_read_as_in_training_with_their_whole_rows(tmp_path, kind):
    stored = Columns(template="Sum up: {visit}", response="note", system="s")
    row = {"id": "007", "visit": "v", "label": "false"}
    asked = Record(turns=(Turn("system", "s"), Turn("user", "Sum up: v")))
    for each in (row, row | {"note": "n"}):
        assert list(read_prompts(save(tmp_path, kind, [each]), stored)) == [(each, asked)]
    assert stored.prompt_record("v") == asked
    assert stored.overridden_by(Columns(prompt="x")) == Columns(
        prompt="x", response="note", system="s"
    )
    ((_, record),) = read_prompts(save(tmp_path, kind, [{"messages": [*EARLIER, bot("d")]}]))
    assert record == chat("a", "b", "c")


def test_a_command_says_its_columns_once_and_keeps_its_json_clean(
    tmp_path, monkeypatch, capsys, caplog
):
    caplog.set_level("INFO", "splitward")  # and set back afterwards
    monkeypatch.setattr(logging.getLogger("splitward"), "handlers", [])
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    show_notices()
    rows = [{"ask": "q", "ward": "w", "id": 1, "output": "a", "ok": ok} for ok in (True, False)]
    path = save(tmp_path, "csv", rows)
    flags = ["--prompt-column", "ask", "--context-column", "ward", "--mark-column", "ok", "--json"]
    build_app()(["identifiers", str(path), *flags], standalone_mode=False)
    list(read_records(path, Columns(prompt="ask", context=["ward"], mark="ok")))
    out, err = capsys.readouterr()
    assert json.loads(out)["records"] == 1
    assert err.replace(f"{path}: ", "").splitlines() == [
        "prompt: ask; context: ward; response: output; training mark: ok; unused: id",
        "1 record left out, as marked not for training",
    ]
