"""What users choose about a comparison of routes. Light to import, for the command line."""

from pydantic import Field

from splitward.settings import MEMORY_HELP, AssumedSpeeds


class RouteOptions(AssumedSpeeds):
    """What to assume of the machines that cannot be timed from here, and how long a run may take.

    Args:
        server_tflops: The rate of a server's matrix products, in TFLOP/s.
        link_mbps: The link's speed each way, in Mbit/s.
        round_trip_ms: The link's round trip, in milliseconds.
        disk_mb_per_s: How fast this machine's disk is read, in MB/s.
        max_hours: The longest run to recommend, if any route that will do is that fast.
        memory: For a run at home, the most memory to take, in GiB.

    Raises:
        pydantic.ValidationError: If an option is unknown or out of range.

    Example:
        >>> options = splitward.RouteOptions(link_mbps=10_000, round_trip_ms=0.2, max_hours=8)
    """

    max_hours: float = Field(
        default=24, gt=0, description="Recommend the safest route that takes no longer."
    )
    memory: float | None = Field(default=None, gt=0, le=1e6, description=MEMORY_HELP)
