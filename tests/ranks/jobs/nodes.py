"""Four ranks with a cache each: what they fetch and judge, and groups of them."""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh

import forebay as fb
from tests.ranks.datasets import ids, loader, read
from tests.ranks.jobs import FOLDER, RANK, report

dist.init_process_group("gloo")


def is_kept(row):
    with (FOLDER / f"judged-{RANK}").open("a") as log:
        log.write(".")
    return row["label"] % 3 > 0


def run(name, dataset, size=16, **options):
    fb.configure(cache_dir=FOLDER / f"cache-{RANK}-{name}")
    (FOLDER / f"judged-{RANK}").write_text("")
    dist.barrier()
    with loader(dataset(), size, shuffle_bytes="8MB", **options) as batches:
        try:
            seen = [ids(batch) for batch in batches]
        except fb.StateError as error:
            seen = str(error)
        fetched = batches.stats()["bytes_fetched"]
    judged = (FOLDER / f"judged-{RANK}").stat().st_size
    report(name, {"seen": seen, "fetched": fetched, "judged": judged})


def filtered(kind):
    return read(f"s3://{kind}", kind).filter(is_kept)


run("csv", lambda: filtered("csv"), shuffle=True)
run("parquet", lambda: filtered("parquet"), shuffle=True)
run("files", lambda: read("s3://files", "files").filter(is_kept, ["label"]), shuffle="node")
run("split", lambda: read("s3://csv", "csv").split(0.8, 0.2)[0].filter(is_kept), shuffle=True)
run("blocks", lambda: filtered("csv"), shard="blocks")
rows = fb.from_sequence([{"id": i} for i in range(400)])
run("by rank", lambda: rows.filter(lambda row: row["id"] // 100 != int(os.environ["RANK"])))
run(
    "two filters",
    lambda: fb.concat(
        [rows.filter(lambda row: row["id"] == 1), rows.filter(lambda row: row["id"] in (2, 3, 4))]
    ),
)

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
run("mesh", lambda: rows, shuffle=True, group=mesh["dp"])
run("group", lambda: rows, shuffle=True, group=mesh.get_group("tp"))
run("own seeds", lambda: rows, shuffle=True, seed=RANK // 2, group=mesh["tp"])
run("other seeds", lambda: rows, shuffle=True, seed=RANK // 2, group=mesh["dp"])
try:
    fb.Loader(rows, 4, group=mesh)
except fb.UsageError as error:
    report("whole mesh", str(error))

del os.environ["LOCAL_WORLD_SIZE"]  # As under mp.spawn.
with loader(rows, 4) as batches:
    dist.barrier()
    len(batches)
dist.barrier()
with loader(rows, 4) as batches:
    len(batches)
    report("memory", batches._open().engine.session.settings.memory_limit)

accelerator = fb.adapt(
    Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
)
split = accelerator.prepare(accelerator.prepare(fb.Loader(rows, 16)).loader)
report("split batches", [ids(batch) for batch in split])
accelerator.state._reset_state()
config = ParallelismConfig(dp_shard_size=2, tp_size=2)
accelerator = Accelerator(cpu=True)
accelerator.state.device_mesh = config.get_device_mesh("cpu")  # It refuses to set this on CPUs.
stock = accelerator.prepare_data_loader(torch.utils.data.DataLoader(range(400), 16))
report("accelerate's own", [batch.tolist() for batch in stock])
run("accelerate", lambda: rows)
accelerator.state._reset_state()

strategy = ModelParallelStrategy(lambda model, _: model, 2, 2, process_group_backend="gloo")
(fabric := Fabric(accelerator="cpu", devices=4, strategy=strategy)).launch()
run("fabric", lambda: rows)
