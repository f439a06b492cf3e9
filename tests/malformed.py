"""Ways for a frame to be wrong."""

import json

import torch
from hypothesis import strategies as st

from splitward.wire.frames import Frame

_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
_SPOILERS = [
    lambda tensor: tensor.double(),
    lambda tensor: tensor.to(torch.int8),
    lambda tensor: tensor[None],
    lambda tensor: tensor.flatten()[:-1],
    lambda tensor: tensor * torch.nan,
    lambda tensor: tensor.float().fill_(torch.inf),
]


def spoiled_tensors(frame):
    def spoil(name, spoiler):
        changed = {name: spoiler(frame.tensors[name].clone())}
        return Frame(frame.op, frame.fields, frame.tensors | changed).encode()

    return st.builds(spoil, st.sampled_from(sorted(frame.tensors)), st.sampled_from(_SPOILERS))


def mutations(frame):
    data = frame.encode()
    place = st.integers(0, min(len(data), 400) - 1)
    field = st.sampled_from([*frame.fields, "extra"])
    return st.one_of(
        st.binary(max_size=40),
        st.builds(lambda end: data[:end], st.integers(0, len(data) - 1)),
        st.builds(
            lambda at, new: data[:at] + new + data[at + len(new) :],
            place,
            st.binary(min_size=1, max_size=8),
        ),
        st.builds(
            lambda k, v: Frame(frame.op, frame.fields | {k: v}, frame.tensors).encode(),
            field,
            _JSON,
        ),
        *([spoiled_tensors(frame)] if frame.tensors else []),
    )


@st.composite
def damaged(draw, data):
    """`data` cut short, or with a stretch flipped, written over, dropped, doubled or inserted."""
    # Hypothesis prefers small integers, and damage does not.
    at = draw(st.randoms(use_true_random=True)).randrange(len(data))
    before, after, length = data[:at], data[at:], draw(st.integers(1, 600))
    new = draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, bytes(length)]))
    changes = [
        bytes([after[0] ^ 1 << length % 8]) + after[1:],
        (new + after[len(new) :])[: len(after)],
        b"",
        after[length:],
        after[:length] + after,
        new + after,
    ]
    return before + changes[draw(st.integers(0, len(changes) - 1))]


def hostile_json():
    """Text for the place of a JSON value: deep, huge, ill-typed or full of escapes."""
    size = st.sampled_from([20, 250, 5_000, 100_000])
    return st.one_of(
        size.map(lambda depth: "[" * depth + "]" * depth),
        size.map(lambda depth: '{"a":' * depth + "1" + "}" * depth),
        size.map(lambda digits: "9" * digits),
        size.map(lambda digits: "1e" + "9" * digits),
        st.sampled_from(['"\\ud800"', '{"\\u001b[2J": 1}', "NaN", "-Infinity", "-1", "2", "true"]),
        _JSON.map(json.dumps),
    )
