"""A rank keeps to its share of what its launcher, its cgroups and its pod allow."""

import errno
import fcntl
import os
import socket

import pytest

import forebay as fb
from forebay import _machine
from forebay._machine import usable_cpus, usable_memory
from forebay._settings import current_settings
from forebay.cache import scan
from forebay.cache.cache import Cache
from forebay.cache.locks import try_lock
from tests.data import finish, start
from tests.servers import write

GB = 10**9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """128 CPUs and 1,000 GB, with `files` in place of /proc/self and /sys/fs/cgroup."""

    def make(files, own=128):
        write(tmp_path, files)
        monkeypatch.setattr(_machine, "PROC", tmp_path / "proc")
        monkeypatch.setattr(_machine, "CGROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(_machine, "machine_memory", lambda: 1000 * GB)
        monkeypatch.setattr(_machine, "_affinity", lambda pid: set(range(128 if pid else own)))

    return make


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_WORLD_SIZE": "8"},
        {"LOCAL_SIZE": "8"},
        {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"},
        {"SLURM_STEP_TASKS_PER_NODE": "4(x2),8,2", "SLURM_NODEID": "2"},
        {"SLURM_STEP_TASKS_PER_NODE": "1(x4)", "LOCAL_WORLD_SIZE": "8"},
        {"SLURM_TASKS_PER_NODE": "8(x2)", "SLURM_PROCID": "3"},
    ],
)
@pytest.mark.parametrize("bound_to", [128, 16])
def test_each_launchers_ranks_divide_the_machine_once(machine, monkeypatch, variables, bound_to):
    machine({}, bound_to)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (usable_cpus(), usable_memory()) == (16, 125 * GB)


def test_a_batch_script_is_one_task_whatever_its_job_has(machine, monkeypatch):
    machine({})
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "16")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert usable_cpus() == 128


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup/cpu.max": "150000 100000", "cgroup/memory.max": f"{4 * GB}"},
        {
            "proc/cgroup": "0::/slurm/job_7/step_0/task_0\n",
            "cgroup/slurm/job_7/memory.max": f"{4 * GB}",
            "cgroup/slurm/job_7/step_0/memory.max": "max",
            "cgroup/slurm/job_7/step_0/cpu.max": "200000 100000",
            "cgroup/slurm/job_7/step_0/task_0/cpu.max": "max 100000",
        },
        {
            "proc/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "cgroup/memory/memory.limit_in_bytes": f"{4 * GB}",
            "cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cgroup/cpu,cpuacct/docker/abc/cpu.cfs_quota_us": "200000",
            "cgroup/cpu,cpuacct/docker/abc/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_the_tightest_cgroup_of_either_version_counts(machine, files):
    machine(files)
    assert (usable_cpus(), current_settings().memory_limit) == (2, GB)


@pytest.mark.parametrize(
    ("root", "is_capped"),
    [(None, True), ("/pods/a/volumes/kubernetes.io~empty-dir/cache", True), ("/", False)],
)
def test_a_pods_own_storage_gets_a_small_cache(machine, monkeypatch, cache_dir, root, is_capped):
    mounts = "1 0 0:1 / / rw - overlay overlay rw\n"
    mounts += f"2 1 8:1 {root} {cache_dir} rw - ext4 /dev/sdb rw\n" if root else ""
    machine({"proc/mountinfo": mounts})
    monkeypatch.setattr("forebay.cache.space.POD_LIMIT", 1000)
    assert Cache(current_settings()).limit > 1000
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert (Cache(current_settings()).limit == 1000) == is_capped


def test_locks_hold_where_they_need_the_files_mode_as_on_nfs(monkeypatch):
    flock = fcntl.flock

    def as_on_nfs(descriptor, kind):
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if kind & fcntl.LOCK_EX and mode == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, kind)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    cache = Cache(current_settings())
    lease = cache.lease("a dataset", bytes(16))
    with open(unfinished := f"{cache.root}/tmp/unfinished", "wb", buffering=0) as writer:
        try_lock(writer.fileno())
        writer.write(b"half")
        cache.prepare()
        assert os.path.exists(unfinished)
    assert [record.last_used for record in scan.records(cache.root)] == [scan.IN_USE]
    lease.close()
    cache.prepare()
    assert not os.path.exists(unfinished)


@pytest.mark.slow
def test_two_loaders_of_a_large_machine_fit_in_256_descriptors():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data = fb.from_sequence(range(400)).map(lambda n: n)
        loaders = [fb.Loader(data, 2, num_workers=32, output="numpy") for _ in range(2)]
        print(*(sum(int(batch.sum()) for batch in each) for each in loaders * 2))
    """
    assert finish(start(code))[0].split() == [str(sum(range(400)))] * 4


def test_a_descriptor_is_sent_again_when_macos_finds_the_buffer_full(monkeypatch):
    send = socket.send_fds
    faults = [OSError(errno.EMSGSIZE, "Message too long")] * 2

    def as_on_macos(*arguments):
        if faults:
            raise faults.pop()
        return send(*arguments)

    monkeypatch.setattr(socket, "send_fds", as_on_macos)
    assert [batch.tolist() for batch in fb.Loader(fb.from_sequence([-1]).map(abs), 1)] == [[1]]
    assert not faults
