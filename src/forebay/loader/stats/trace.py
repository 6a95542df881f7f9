"""Write a meter's events in the Trace Event format, which Perfetto and Chrome open."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

# An event's track, its name, its start and end by `perf_counter`, and the seconds of its parts.
Event: TypeAlias = tuple[int, str, float, float, Mapping[str, float] | None]

# Any other track than these two is the id of the process that made a batch.
LOOP = -1
TRANSFER = -2


def write_trace(events: Sequence[Event], path: str | os.PathLike[str]) -> None:
    pid = os.getpid()
    events = sorted(events, key=lambda event: event[2])
    zero = events[0][2] if events else 0.0
    names = {LOOP: "training loop", TRANSFER: "copy to the device", pid: "making batches"}
    tracks = dict.fromkeys([LOOP, *(event[0] for event in events)])
    numbers = {track: number for number, track in enumerate(tracks, 1)}

    def record(kind: str, name: str, track: int, **more: Any) -> dict[str, Any]:
        return {"ph": kind, "name": name, "pid": pid, "tid": pid + numbers[track], **more}

    records = [record("M", "process_name", LOOP, args={"name": "forebay"})]
    for track in tracks:
        name = names.get(track, f"worker {track}")
        records.append(record("M", "thread_name", track, args={"name": name}))
    for track, name, *times, parts in events:
        # Both ends are rounded, so that slices which touch do not come to overlap.
        start, end = (round((time - zero) * 1e6) for time in times)
        seconds = {f"{stage}_seconds": value for stage, value in (parts or {}).items()}
        records.append(record("X", name, track, ts=start, dur=end - start, args=seconds))
    with open(path, "w") as file:
        json.dump({"traceEvents": records, "displayTimeUnit": "ms"}, file)
