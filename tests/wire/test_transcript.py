"""Damage to a transcript is named, a killed run's opens, and recording touches no one's files."""

import json
import shutil
import struct
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from malformed import damaged, hostile_json
from rigs import new_session

import splitward
from splitward import Cut, InputError
from splitward.client.connecting import connections
from splitward.wire.messages import Apply, Done, Failure, Forward, Result
from splitward.wire.transcript import Manifest, Recorder, Transcript

MANIFEST = Manifest(model="m", revision="r", cut=Cut(head=1, tail=1), protect="none")
FIRST, SECOND = "frames-0000.bin", "frames-0001.bin"
ENTRY_1 = struct.Struct("<BQdQ")


def frames(value=1.0):
    """Three steps, as (exchange, bytes, is a reply, kept whole)."""
    for step in range(3):
        states = {"states": torch.full((3, 8), float(value + step))}
        forward = Forward(mode="train", phase="train", step=step, part=0, lengths=(1, 2))
        yield 2 * step, forward.frame(states).encode(), False, True
        yield 2 * step, Result().frame(states).encode(), True, step != 1
        yield 2 * step + 1, Apply(step=step, lr=0.1, scale=1).frame().encode(), False, True
        yield 2 * step + 1, Done().frame().encode(), True, True


def write(recorder, entries):
    for number, data, is_reply, whole in entries:
        recorder.write(number, data, 1e9 + number, is_reply=is_reply, whole=whole)


def record(folder, starts=2):
    for start in range(starts):
        with Recorder(folder, MANIFEST) as recorder:
            write(recorder, frames(start))
    return folder


def record_format_1(folder, starts=2, entries=frames):
    folder.mkdir()
    (folder / "manifest.json").write_text(json.dumps(MANIFEST.model_dump() | {"format": 1}))
    for start in range(starts):
        with (folder / f"frames-{start:04}.bin").open("wb") as file:
            for number, data, is_reply, whole in entries(start):
                file.write(ENTRY_1.pack(is_reply + 2 * (not whole), number, 1e9, len(data)))
                file.write(data if whole else data[: 4 + int.from_bytes(data[:4], "little")])
    return folder


def stored_frames(folder):
    pairs = ((each.request, each.reply) for each in Transcript(folder).exchanges)
    return [stored for pair in pairs for stored in pair if stored]


def read_all(folder):
    return [
        (each.size, each.time, each.header, each.whole and each.read().encode())
        for each in stored_frames(folder)
    ]


def overwrite(path, at, new):
    data = path.read_bytes()
    path.write_bytes(data[:at] + new + data[at + len(new) :])


def shorten(path, size):
    path.write_bytes(path.read_bytes()[:size])


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "record"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return record(tmp_path_factory.mktemp("whole") / "record")


def test_what_was_recorded_is_read_back(whole):
    sent = [data if kept else False for start in (0, 1) for _, data, _, kept in frames(start)]
    assert [each.whole and each.raw() for each in stored_frames(whole)] == sent
    Transcript(str(whole)).verify()


DAMAGE = {
    "size": lambda at: overwrite(at.path, at.offset - 5, b"\x7f"),
    "payload": lambda at: overwrite(at.path, at.offset + at.size - 4, b"\x01"),
    "header": lambda at: overwrite(at.path, at.offset + at.raw().index(b'"step"') + 7, b"7"),
    "cut inside a frame": lambda at: shorten(at.path, at.offset + 9),
    "cut between frames": lambda at: shorten(at.path, at.offset + at.size),
    "emptied": lambda at: shorten(at.path, 0),
    "lengthened": lambda at: overwrite(at.path, at.path.stat().st_size, b"\n"),
    "missing": lambda at: at.path.unlink(),
    "another start's": lambda at: shutil.copy(at.path.with_name(FIRST), at.path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_a_frames_file_is_named(damage, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "record")
    DAMAGE[damage](stored_frames(folder)[16])
    for reading in (read_all, lambda folder: Transcript(folder).verify()):
        with pytest.raises(InputError, match=f"{SECOND} is (damaged|missing)"):
            reading(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cut": {"head": 2, "tail": 1}}, "fails its checksum"),
        ({"protect": "noise"}, "fails its checksum"),
        ({"format": 1}, "manifest.json is damaged"),
        ({"format": 3}, "a later splitward"),
        ({"\x1b[2J": 1}, r"manifest.json is damaged[^\x1b]*$"),
    ],
)
def test_damage_to_the_manifest_is_named(changes, message, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "record")
    edit_manifest(folder, **changes)
    with pytest.raises(InputError, match=message):
        Transcript(folder)


def test_a_kill_excuses_the_last_frame_and_no_other(tmp_path):
    with Recorder(tmp_path / "live", MANIFEST) as recorder:
        write(recorder, frames())
        folder = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    (*_, before, last), expected = stored_frames(folder), read_all(folder)
    for size in range(last.offset + last.size - 1, before.offset + before.size - 1, -1):
        shorten(last.path, size)
        assert len(stored_frames(folder)) == len(expected) - 1
    assert read_all(record(folder, 1))[: len(expected) - 1] == expected[:-1]
    shorten(last.path, before.offset + before.size - 1)
    with pytest.raises(InputError, match=f"{FIRST} is damaged"):
        read_all(folder)


def test_a_kill_before_a_file_is_listed_is_no_damage(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "record")
    (folder / "frames-0002.bin").touch()
    assert len(read_all(record(folder, 1))) == 36


def test_a_frame_that_was_interrupted_is_written_over(tmp_path):
    with Recorder(tmp_path, MANIFEST) as recorder:
        write(recorder, list(frames())[:4])
        recorder._writer._file.write(bytes(50_000))
        write(recorder, list(frames())[4:])
    assert len(read_all(tmp_path)) == 12


def test_format_1_opens_whole_and_takes_a_resumed_run(tmp_path):
    folder = record_format_1(tmp_path / "record")
    before, first = read_all(folder), (folder / FIRST).read_bytes()
    Transcript(folder).verify()
    after = read_all(record(folder, 1))
    assert (len(before), len(after), after[:24]) == (24, 36, before)
    assert (folder / FIRST).read_bytes() == first
    Transcript(folder).verify()


@pytest.mark.parametrize("name", ["split", "masked/server-1", "masked/server-2"])
def test_a_released_transcript_passes_every_check(name):
    Transcript(Path(__file__).parents[1] / "released" / "stored" / name).verify()


def test_format_1_opens_after_a_kill_at_any_byte_and_says_so(tmp_path, caplog):
    folder = record_format_1(tmp_path / "record", 1)
    *_, before, last, _ = stored_frames(folder)[:10]
    for size in range(last.offset + last.size - 1, before.offset + before.size, -1):
        shorten(last.path, size)
        caplog.clear()
        assert len(stored_frames(folder)) == 8
        assert f"{FIRST} ends inside the frame" in caplog.text


def test_format_1_opens_with_a_bad_frame_that_did_cross(tmp_path):
    def diverged(start):
        refusal = Failure(kind="busy", reason="no").frame().encode()
        yield from frames()
        yield 6, next(frames(torch.nan))[1], False, True
        yield from [(6, refusal, True, True)] * 2

    folder = record_format_1(tmp_path / "record", 1, diverged)
    Transcript(folder).verify()
    assert len(read_all(folder)) == 14


DAMAGE_1 = {
    "huge size": lambda at: overwrite(at.path, at.offset - 5, b"\x7f"),
    "size to the end": lambda at: overwrite(
        at.path, at.offset - 8, struct.pack("<Q", at.path.stat().st_size - at.offset)
    ),
    "flags": lambda at: overwrite(at.path, at.offset - ENTRY_1.size, b"\x40"),
    "number": lambda at: overwrite(at.path, at.offset - ENTRY_1.size + 1, b"\x00"),
    "header length": lambda at: overwrite(at.path, at.offset + 2, b"\x01"),
    "table": lambda at: overwrite(at.path, at.offset + at.raw().index(b"F32"), b"F16"),
    "field": lambda at: overwrite(at.path, at.offset + at.raw().index(b"train"), b"brain"),
    "lengths": lambda at: overwrite(at.path, at.offset + at.raw().index(b"[1,2]"), b"[1,3]"),
    "not finite": lambda at: overwrite(at.path, at.offset + at.size - 4, b"\xff" * 4),
    "missing": lambda at: at.path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE_1)
def test_format_1_gets_the_checks_that_its_structure_allows(damage, tmp_path):
    folder = record_format_1(tmp_path / "record")
    DAMAGE_1[damage](stored_frames(folder)[4])
    with pytest.raises(InputError, match=f"{FIRST} is (damaged|missing)"):
        assert len(read_all(folder)) == 24
        Transcript(folder).verify()


@given(st.sampled_from([FIRST, SECOND, "manifest.json"]), st.data())
def test_any_change_is_refused_or_reads_the_same(whole, name, data):
    with scratch() as folder:
        path = shutil.copytree(whole, folder) / name
        path.write_bytes(data.draw(damaged(path.read_bytes())))
        with suppress(InputError):
            assert read_all(folder) == read_all(whole)
            assert Transcript(folder).manifest == MANIFEST


@given(st.data())
def test_no_change_to_format_1_hides_a_frame_in_silence(caplog, data):
    with scratch() as folder:
        path = record_format_1(folder, 1) / FIRST
        original = path.read_bytes()
        path.write_bytes(changed := data.draw(damaged(original)))
        caplog.clear()
        with suppress(InputError):
            Transcript(folder).verify()
            assert len(read_all(folder)) == 12 or len(changed) != len(original) or caplog.text


@given(st.sampled_from([1, 2]), st.sampled_from(["", "format", "cut", "files"]), hostile_json())
def test_a_hostile_manifest_is_refused_in_plain_text(whole, version, key, text):
    with scratch() as folder:
        shutil.copytree(whole, folder) if version == 2 else record_format_1(folder)
        edit_manifest(folder, **{key: "HERE"})
        path = folder / "manifest.json"
        path.write_text(path.read_text().replace('"HERE"', text) if key else text)
        try:
            assert len(read_all(folder)) == 24
        except InputError as error:
            assert str(error).isprintable()


@pytest.mark.parametrize("servers", [1, 2])
def test_recording_leaves_the_users_files_and_modes_alone(servers, tiny_checkpoint, tmp_path):
    session = new_session(tiny_checkpoint, "masked" if servers == 2 else "none")
    _, certs = splitward.make_certificates(tmp_path / "certs", ["127.0.0.1"])

    def record_into(folder):
        remote = splitward.Remote(server=["127.0.0.1:1"] * servers, certs=certs, record=folder)
        with connections(remote, session):
            """Nothing is dialled."""

    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o755)
    (shared / ".keep").touch()
    record_into(shared)
    assert shared.stat().st_mode & 0o777 == 0o755
    assert all(path.stat().st_mode & 0o077 == 0 for path in shared.rglob("[!.]*"))
    for name in ("notes.txt", "manifest.json"):
        (folder := tmp_path / name).mkdir()
        (folder / name).write_text("{}")
        for target in (folder, folder / name):
            with pytest.raises(InputError):
                record_into(target)
        assert [path.read_text() for path in folder.iterdir()] == ["{}"]
