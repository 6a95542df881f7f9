"""This process's share of the machine: of what its container or job may use, among the ranks."""

import functools
import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOST_DESCRIPTORS = 8192
PROC = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")
# How torchrun and Ray Train, DeepSpeed, Open MPI, MPICH and MVAPICH tell the ranks on a machine.
_LOCAL_SIZES = (
    *("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    *("MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"),
)

_ranks_found = 1


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def usable_memory() -> int:
    """This process's part of the memory that its container or job allows."""
    return int(min(machine_memory(), _cgroup_limits(PROC, CGROUPS)[1])) // ranks_here()


def usable_cpus() -> int:
    """This process's part of the CPUs that its affinity, its container or job, and Ray allow."""
    own = _affinity(0)
    quota = _cgroup_limits(PROC, CGROUPS)[0]
    if from_ray := _ray_cpus():
        return math.ceil(min(len(own), quota, from_ray))
    # A launcher that binds each rank to CPUs of its own has divided its CPUs already.
    shared = math.ceil(min(len(own | _affinity(os.getppid())), quota))
    return max(1, min(len(own), shared // ranks_here()))


def ranks_here() -> int:
    return stated_ranks_here() or _ranks_found


def stated_ranks_here() -> int | None:
    """How many ranks the launcher says that it has started on this machine."""
    for name in _LOCAL_SIZES:
        if (size := os.environ.get(name, "")).isdigit():
            return max(1, int(size))
    return _slurm_tasks_here()


def note_ranks_here(count: int) -> None:
    """For launchers that do not state it, such as Lightning and `mp.spawn`."""
    global _ranks_found
    _ranks_found = count


def raise_descriptor_limit(most: int = MOST_DESCRIPTORS) -> int:
    """Allow this process as many open files as it may ever need, and give the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = most if hard == resource.RLIM_INFINITY else min(hard, most)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted


def counts_against_pod(folder: str) -> bool:
    """Whether Kubernetes counts this folder towards a limit that no process can see."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return False
    with suppress(OSError, ValueError):
        mounts = [line.split() for line in (PROC / "mountinfo").read_text().splitlines()]
        above = [fields for fields in mounts if Path(folder).resolve().is_relative_to(fields[4])]
        _, _, _, root, point, *_ = max(reversed(above), key=lambda fields: len(fields[4]))
        return point == "/" or "kubernetes.io~empty-dir" in root
    return False


def _slurm_tasks_here() -> int | None:
    """From counts such as `8(x2),4`. A batch script has the job's counts too, and is one task."""
    variables = os.environ
    counts = variables.get("SLURM_STEP_TASKS_PER_NODE")
    if variables.get("SLURM_PROCID", "0") != "0" or variables.get("WORLD_SIZE", "1") != "1":
        counts = counts or variables.get("SLURM_TASKS_PER_NODE")
        counts = counts or variables.get("SLURM_NTASKS_PER_NODE")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts or "")
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return by_node[min(int(variables.get("SLURM_NODEID", 0)), len(by_node) - 1)] if runs else None


def _affinity(process: int) -> set[int]:
    with suppress(AttributeError, OSError):  # macOS has none.
        return os.sched_getaffinity(process)
    return set(range(os.cpu_count() or 1))


def _ray_cpus() -> int:
    """What Ray gave this task, trial or Train worker. 0 outside one, or if it asked for none."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return 0
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return 0
    return math.ceil(float(context.get_assigned_resources().get("CPU", 0)))


@functools.cache
def _cgroup_limits(proc: Path, root: Path) -> tuple[float, float]:
    """The tightest limits on CPUs and memory, in this process's cgroups or any above them."""
    cpus = [math.inf]
    memory = [math.inf]
    for folder in _cgroup_folders(proc, root):
        quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            cpus.append(quota[0] / quota[1])
        memory += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(cpus), min(memory)


def _cgroup_folders(proc: Path, root: Path) -> Iterator[Path]:
    """Version 1 has a tree for each set of controllers. A container may see only its own root."""
    yield root
    with suppress(OSError):
        for line in (proc / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for tree in {controllers, *controllers.split(",")}:
                yield from (root / tree / folder for folder in [own, *own.parents])


def _numbers(folder: Path, *names: str) -> list[int]:
    found = []
    for name in names:
        with suppress(OSError, ValueError):  # There is no such file, or its limit is "max".
            found += [int(word) for word in (folder / name).read_text().split()]
    return found
