"""Frames as gRPC messages: one that gives the size, so a refusal is quick, then the pieces."""

import os
from collections.abc import Callable, Iterable, Iterator

from splitward.errors import ProtocolError

# gRPC's own log would repeat, less clearly, each error that we report.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

SERVICE, METHOD, COMPUTING = "splitward.Server", "Converse", "Computing"
CHUNK_BYTES = 2**20
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 2 * CHUNK_BYTES),
    # Pings find a link that died in silence, without a limit on how long a step computes.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Let the next micro-batches arrive while this one is being computed.
    ("grpc.http2.lookahead_bytes", 16 * CHUNK_BYTES),
]


class Oversized(ProtocolError):
    def __init__(self, size: int, allowed: int) -> None:
        super().__init__(f"a frame of {size:,} bytes is over the limit of {allowed:,}")
        self.size = size


def to_chunks(frame: bytes) -> Iterator[bytes]:
    yield len(frame).to_bytes(8, "little")
    for start in range(0, len(frame), CHUNK_BYTES):
        yield frame[start : start + CHUNK_BYTES]


def from_chunks(chunks: Iterable[bytes], limit: Callable[[], int]) -> Iterator[bytes]:
    """Rejoin frames. `limit` is asked as each one starts."""
    stream = iter(chunks)
    for announcement in stream:
        if len(announcement) != 8:
            raise ProtocolError("malformed stream: a frame must start with its size in 8 bytes")
        size, allowed = int.from_bytes(announcement, "little"), limit()
        if size > allowed:
            raise Oversized(size, allowed)
        frame = bytearray()
        while len(frame) < size:
            if (chunk := next(stream, None)) is None:
                return
            frame += chunk
        if len(frame) > size:
            raise ProtocolError("malformed stream: a frame is longer than announced")
        yield bytes(frame)
