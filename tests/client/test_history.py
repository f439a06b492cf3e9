"""A run's statement says what servers really got, over all of the run's commands."""

import re
from contextlib import chdir

import pytest
from released import making

import splitward
import splitward.client.history
from splitward import InputError, Remote
from splitward.data.reading import read_records, sample_path
from splitward.errors import LinkError
from splitward.server.service import Conversation
from splitward.wire.frames import Frame

READ, NOTHING = "A server could read private text", "No record was sent to any server"


def text(run):
    page = (run / "statement.html").read_text()
    return " ".join(re.sub(r"(?s)<style>.*?</style>|<.*?>", " ", page).split())


def test_a_run_at_home_says_so_and_quotes_no_record(fit, tmp_path):
    fit(holdout=2)
    list(splitward.generate(tmp_path / "run", "Hello", max_new_tokens=1))
    assert NOTHING in text(tmp_path / "run")
    assert len(splitward.statement(tmp_path / "run").uses) == 1
    stored = text(tmp_path / "run") + (tmp_path / "run/history.json").read_text()
    assert not any(each[:20] in stored for r in read_records(sample_path()) for each in r.texts)


def test_each_kind_is_on_the_page_before_it_reaches_the_server(fit, remote, tmp_path, monkeypatch):
    seen, answer = {}, Conversation.answer

    def look(self, data):
        frame = Frame.decode(data)
        seen.setdefault((frame.op, frame.fields.get("mode")), text(tmp_path / "run"))
        return answer(self, data)

    monkeypatch.setattr(Conversation, "answer", look)
    fit(remote=remote, holdout=2)
    list(splitward.generate(tmp_path / "run", "Hello", remote=remote, max_new_tokens=1))
    for request, words in {
        ("forward", "evaluate"): "Held-out records: up to 2",
        ("forward", "train"): "Training records: up to 310",
        ("backward", None): "(gradients)",
        ("apply", None): "it holds those weights",
        ("load", None): "Trained weights, with",
        ("forward", "generate"): "Prompts, and",
    }.items():
        assert words not in seen["open", None]
        assert all(each in seen[request] for each in (words, READ, "killed, or still runs"))
    assert "killed" not in text(tmp_path / "run")


def test_a_run_that_moves_keeps_every_server_on_its_page(fit, remote, tiny_folder, certs, tmp_path):
    options = {"settings": {"steps": 4}, "checkpoint_every": 1}
    fit(stop=1, remote=remote, check_share=1, **options)
    with splitward.serve(str(tiny_folder), "127.0.0.1:0", certs / "server") as address:
        other = remote.model_copy(update={"server": [address], "retry_seconds": 0})
        fit(stop=2, remote=other, check_share=0, **options)
    with pytest.raises(LinkError):
        fit(remote=other, **options)
    fit(**options)
    uses, page = splitward.statement(tmp_path / "run").uses, text(tmp_path / "run")
    assert [(use.ending, use.steps, use.checked) for use in uses] == [
        *(("stopped", (1, 1), 1), ("stopped", (2, 2), 0)),
        *(("link_lost", None, 0), ("done", (3, 4), 0)),
    ]
    assert ["weights" in kinds for use in uses[:2] for kinds in use.servers.values()] == [0, 1]
    assert not uses[2].sent
    said = READ, remote.server[0], address, "accepted that a server may read", "was not checked"
    assert all(words in page for words in said)


def test_a_run_made_at_home_and_used_through_a_server_says_so(fit, remote, tmp_path):
    fit(protect="sanitize:names=lists")
    list(splitward.generate(tmp_path / "run", "Hello", remote=remote, max_new_tokens=1))
    page = text(tmp_path / "run")
    assert all(words in page for words in (READ, "Trained weights, with", "that was missed"))
    assert "Training records" not in page
    assert "given for evaluation" not in page
    (few := tmp_path / "few.jsonl").write_text("\n".join(sample_path().read_text().split("\n")[:2]))
    splitward.evaluate(
        tmp_path / "run", few, remote=remote, sampling=splitward.Sampling(max_new_tokens=1)
    )
    assert "given for evaluation" in text(tmp_path / "run")


def test_two_servers_each_got_shares(fit, tiny_folder, tmp_path):
    certs, model = tmp_path / "certs", str(tiny_folder)
    first, client = splitward.make_certificates(certs, ["127.0.0.1"])
    splitward.make_certificates(certs, ["127.0.0.1"], server="two")
    with (
        splitward.serve(model, "127.0.0.1:0", first) as one,
        splitward.serve(model, "127.0.0.1:0", first.with_name("two")) as two,
    ):
        both = Remote(server=[one, two], certs=client, independent_servers=True)
        fit(remote=both, settings={"steps": 1, "batch_size": 1})
    history, page = splitward.statement(tmp_path / "run"), text(tmp_path / "run")
    assert history.exposure == "shares"
    assert list(history.uses[0].servers.values()) == [["training", "gradients"]] * 2
    assert all(words in page for words in ("different operators", "collude", "Every result"))


def test_a_past_that_is_not_known_is_never_called_private(fit, remote, received, tmp_path):
    with chdir(making.unpack(tmp_path / "old")):
        making.train("interrupted")
    page = text(tmp_path / "old/interrupted")
    assert "begun by splitward 0.1.0" in page
    assert NOTHING not in page

    fit(stop=1, remote=remote)
    history, count = tmp_path / "run/history.json", len(received)
    history.write_text(history.read_text().replace('"training",', ""))
    with pytest.raises(InputError, match=r"history\.json is damaged"):
        fit(remote=remote)
    assert len(received) == count
    history.unlink()
    fit()
    assert "It is not known what servers got" in text(tmp_path / "run")


def test_what_cannot_be_recorded_is_not_sent(fit, remote, received, monkeypatch):
    write = splitward.client.history.write_json

    def full_disk(path, values):
        if any(any(use["servers"].values()) for use in values["uses"]):
            raise OSError("No space left on device")
        write(path, values)

    monkeypatch.setattr("splitward.client.history.write_json", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit(remote=remote)
    assert [Frame.decode(request).op for request in received] == ["open"]


def test_a_page_that_someone_changed_is_kept_beside_the_true_one(fit, tmp_path):
    fit(stop=1)
    page = tmp_path / "run/statement.html"
    page.write_text(signed := page.read_text().replace("<h2>", "Approved<h2>"))
    fit()
    assert "Approved" not in page.read_text()
    assert [each.read_text() for each in page.parent.glob("statement-changed-*")] == [signed]
