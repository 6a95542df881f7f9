"""A folder of JPEGs: shuffled 224-pixel random resized crops, flipped, in uint8 batches of 64.

Forebay has its default settings everywhere. One run of it from S3, three epochs long, gives the
cold rate, the later rate from its cache, the bytes fetched and the memory. The scenarios that would
take longest use a part of the photos, to keep a round to a few minutes on two cores.
"""

from __future__ import annotations

from benchmarks.model import CPUS, Row, Scenario, Suite, Target
from benchmarks.suites.photos import contenders as run
from benchmarks.suites.photos import native
from benchmarks.workloads import large_photos, photos

# The peers' best settings in trials on two cores. On other hardware, check them with --try.
# One worker more than cores was best of 2 to 4: it fills the gaps while batches are handed over.
IMAGEFOLDER = {"workers": CPUS + 1, "prefetch": 4}
# Beside a busy step or with Pillow the extra worker gained nothing, and it slows the step.
IMAGEFOLDER_LOADED = IMAGEFOLDER | {"workers": CPUS}
# 2 to 4 threads tied.
DALI = {"threads": CPUS, "prefetch": 2}
# Best of 2 to 8: spare workers decode while others wait for a shard's first byte.
WEBDATASET = {"workers": 2 * CPUS, "prefetch": 4}
# 2 and 4 workers tied in short epochs, where 4 paid twice the start-up; 8 were slower. A worker
# fetches its whole batch at once. It keeps no files, which would only cost it in a cold epoch, and
# its look-ahead applies only to unshuffled reading.
LITDATA = {"workers": 2 * CPUS, "prefetch": 4, "downloads": 64, "keep": False}
# It antialiases, as the others do, only if it is asked to. That costs it a seventh.
TURBOLOADER = {"prefetch": 4, "antialias": True}
# 3 threads beat 2. Its own decoder, which needs FFmpeg's libraries, was slower than torchvision's.
SPDL = {"threads": CPUS + 1, "ffmpeg": False}

S3 = {"scheme": "s3", "epochs": 1}
BUSY, PIL = {"epochs": 2, "busy": True}, {"epochs": 2, "pil": True}
LOCAL, CENTRE = {"epochs": 2}, {"epochs": 2, "centre": True}

SCENARIOS = {
    "s3": Scenario(
        "From S3 at 30 ms, with an empty cache",
        ["first_batch", "first", "later", "fetched", "memory_1", "memory_2", "memory_3"],
    ),
    "local": Scenario("From local files", ["first_batch", "first", "later", "memory"]),
    "centre": Scenario("`Resize(256)` and `CenterCrop(224)` (half of the photos)", ["later"]),
    "large": Scenario("256 local photos of 12 megapixels", ["first", "later", "memory"]),
    "far": Scenario("From S3 at 150 ms", ["first_batch", "first", "fetched", "memory"]),
    "four": Scenario(
        "Four jobs at once from S3, each in its own order (a quarter of the photos)",
        ["seconds", "fetched", "memory"],
    ),
    "busy": Scenario(
        "Beside a step that is busy in Python (a quarter of the photos, local)",
        ["first", "later", "step_ms", "step_alone_ms"],
    ),
    "transform": Scenario(
        "With a torchvision transform that is not fused (half of the photos, local)",
        ["first_batch", "first", "later", "memory"],
    ),
    "quality": Scenario("PSNR of the worst photo against Pillow", ["resize_db", "crop_db"]),
}
HEADINGS = {
    "step_alone_ms": "Step with no loader, ms",
    "resize_db": "`Resize((224, 224))`, dB",
    "crop_db": "`Resize(256)` and `CenterCrop(224)`, dB",
}

ROWS = [
    Row("s3/litdata", run.litdata, photos, LITDATA, peer="litdata"),
    Row("s3/webdataset", run.webdataset, run.photo_tars, WEBDATASET, peer="webdataset"),
    Row("s3/forebay", run.forebay, photos, S3 | {"epochs": 3}),
    Row("local/forebay", run.forebay, photos, {"epochs": 3}),
    Row("local/imagefolder", run.imagefolder, photos, IMAGEFOLDER | LOCAL),
    Row("local/dali", run.dali, photos, DALI | LOCAL, peer="dali"),
    Row(
        "local/turboloader",
        native.turboloader,
        native.photo_tar,
        TURBOLOADER | LOCAL,
        peer="turboloader",
    ),
    Row("local/spdl", native.spdl, photos, SPDL | LOCAL, peer="spdl"),
    Row("local/no-kernel", run.forebay, photos, LOCAL | {"kernel": "0"}, scale=0.5),
    Row("centre/forebay", run.forebay, photos, CENTRE | {"epochs": 3}, scale=0.5),
    Row("centre/imagefolder", run.imagefolder, photos, IMAGEFOLDER | CENTRE, scale=0.5),
    Row("large/forebay", run.forebay, large_photos, {"epochs": 5}, scale=0.0256),
    Row("large/no-kernel", run.forebay, large_photos, {"epochs": 3, "kernel": "0"}, scale=0.0256),
    Row("far/forebay", run.forebay, photos, S3, latency_ms=150),
    Row("four/forebay", run.forebay, photos, S3, scale=0.25, jobs=4),
    Row("busy/forebay", run.forebay, photos, BUSY, scale=0.25),
    Row("busy/imagefolder", run.imagefolder, photos, IMAGEFOLDER_LOADED | BUSY, scale=0.25),
    Row("transform/forebay", run.forebay, photos, PIL, scale=0.5),
    Row("transform/imagefolder", run.imagefolder, photos, IMAGEFOLDER_LOADED | PIL, scale=0.5),
    Row("quality/forebay", run.quality, photos, scale=0.025),
]

TARGETS = [
    Target(
        "Cold, over WebDataset on tars", "s3/forebay:first", "s3/webdataset:first", at_least=1.8
    ),
    Target("Cold, over LitData on raw files", "s3/forebay:first", "s3/litdata:first", at_least=1.8),
    *(
        Target(f"Later, over {name}", "local/forebay:later", f"local/{row}:later", at_least=goal)
        for name, row, goal in [
            ("ImageFolder", "imagefolder", 3.5),
            ("DALI on the CPU", "dali", 2.5),
            ("TurboLoader on a tar", "turboloader", 2),
            ("SPDL", "spdl", 3),
        ]
    ),
    Target(
        "First, over ImageFolder", "local/forebay:first", "local/imagefolder:first", at_least=1.8
    ),
    Target(
        "Centre crop, over ImageFolder",
        "centre/forebay:later",
        "centre/imagefolder:later",
        at_least=2.5,
    ),
    Target(
        "12 megapixels, over no kernel",
        "large/forebay:later",
        "large/no-kernel:later",
        at_least=2.5,
    ),
    Target("Cold at 150 ms, over 30 ms", "far/forebay:first", "s3/forebay:first", at_least=0.8),
    Target("Fetched in three epochs, x the data", "s3/forebay:fetched", at_most=1.05),
    Target("Fetched by four jobs, x the data", "four/forebay:fetched", at_most=1.05),
    Target(
        "Busy step: samples a second, over a DataLoader",
        "busy/forebay:later",
        "busy/imagefolder:later",
        at_least=1,
    ),
    Target(
        "Busy step: its own time, over that beside a DataLoader",
        "busy/forebay:step_ms",
        "busy/imagefolder:step_ms",
        at_most=1,
    ),
    *(
        Target(
            f"User's transform, {epochs}, over ImageFolder",
            f"transform/forebay:{figure}",
            f"transform/imagefolder:{figure}",
            at_least=1,
        )
        for figure, epochs in [("first", "first epoch"), ("later", "later epochs")]
    ),
    Target("PSNR of a resize, dB", "quality/forebay:resize_db", at_least=50),
    Target("PSNR of a resize and centre crop, dB", "quality/forebay:crop_db", at_least=50),
    Target("Peak memory of the process tree, GB", "s3/forebay:memory", at_most=0.9),
    Target("Memory, epoch 3 over 2", "s3/forebay:memory_3", "s3/forebay:memory_2", at_most=1.05),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
