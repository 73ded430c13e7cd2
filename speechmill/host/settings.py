"""The options of `speechmill host`."""

from dataclasses import dataclass, field

KEY_VARIABLE = "SPEECHMILL_HOST_KEY"


@dataclass(frozen=True)
class HostSettings:
    key: str = field(default="", repr=False)  # Without one, only this machine is answered.
    language: str | None = None  # For requests that name none.
    recipe: str | None = None
    device: str | None = None
    beams: int = 1
    terms: tuple[str, ...] = ()
    batch_seconds: int = 50
    max_requests: int = 64  # Uploading, waiting or being decoded.
    max_mb: int = 100
    max_seconds: int = 3600
    poll_s: float = 5.0  # Between two looks at the store.
    stall_s: float = 60.0  # A client that sends or takes nothing for this long is dropped.
