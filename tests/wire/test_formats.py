import pytest
import torch

from splitward import InputError, make_certificates
from splitward.wire.frames import Frame
from splitward.wire.states import pack_states, unpack_states
from splitward.wire.tls import Identity


def test_eight_bit_states_are_half_the_size_and_close_beside_an_outlier():
    states = torch.randn(40, 576, generator=torch.Generator().manual_seed(0))
    states[:, 0], states[3] = 3000, 0
    small, plain = (
        Frame("x", {}, pack_states(states, dtype)).encode()
        for dtype in (torch.int8, torch.bfloat16)
    )
    error = (unpack_states(Frame.decode(small), 40, 576) - states)[:, 32:]
    assert 0 < error.norm() < 0.01 * states[:, 32:].norm()
    assert len(small) < 0.54 * len(plain)


def test_certs_adds_parties_and_never_overwrites_a_key(tmp_path):
    server, client = make_certificates(tmp_path, ["gpu.example.org", "127.0.0.1"])
    keys = {path: path.read_bytes() for path in tmp_path.glob("*/key.pem")}
    assert len(set(keys.values())) == 3
    assert all(path.stat().st_mode & 0o077 == 0 for path in keys)
    with pytest.raises(InputError, match="never overwritten"):
        make_certificates(tmp_path, ["other.example.org"])
    second, _ = make_certificates(tmp_path, ["b.example.org"], server="b", clients=["ward-2"])
    assert Identity.load(second, "server").authority == Identity.load(client, "client").authority
    assert all(path.read_bytes() == key for path, key in keys.items())
    with pytest.raises(InputError, match="a server's folder"):
        Identity.load(server, "client")


@pytest.mark.parametrize(
    "arguments", [{}, {"hosts": ["gpu:50051"]}, {"clients": ["../x"]}, {"clients": ["authority"]}]
)
def test_certs_writes_nothing_on_bad_input(arguments, tmp_path):
    with pytest.raises(InputError):
        make_certificates(tmp_path, **arguments)
    assert not list(tmp_path.iterdir())
