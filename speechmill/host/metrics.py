"""What `/metrics` gives Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def add(kind: type, name: str, meaning: str, **more: object) -> Any:
            return kind(f"speechmill_{name}", meaning, registry=registry, **more)

        self.requests = add(Counter, "requests", "Answers.", labelnames=["route", "status"])
        self.latency = add(
            Histogram, "request_seconds", "Of successes.", labelnames=["route"], buckets=_SECONDS
        )
        self.open = add(Gauge, "open_requests", "Uploading, waiting or being decoded.")
        self.audio_s = add(Counter, "audio_seconds", "Transcribed or spoken.")
        self.batch_size = add(Histogram, "batch_size", "Pieces of audio.", buckets=_SIZES)
        self.model = add(Info, "model", "What is being served.")
        self.stale = add(Gauge, "stale", "1 while the live release cannot be read or loaded.")
