import collections
import dataclasses
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import forebay as fb
from tests.data import epoch, finish, loader, photos, start

Pair = collections.namedtuple("Pair", "left right")


def sample(n):
    return {
        "int": n,
        "float": n / 2,
        "flag": n % 2 == 0,
        "text": f"s{n}",
        "array": np.full((2, 3), n, np.float32),
        "large": torch.full((40_000,), n, dtype=torch.bfloat16),
        "nested": {"pair": Pair(n, torch.tensor([n, n]))},
        "views": (np.full(2, n), np.full(3, -n)),
    }


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    assert type(ours) is type(theirs)
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    else:
        assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_those_of_a_stock_dataloader(workers):
    samples = [sample(n) for n in range(7)]
    assert_same(list(fb.Loader(samples, 3, num_workers=workers)), list(DataLoader(samples, 3)))


def test_a_torch_dataset_of_pairs_unpacks():
    pairs = TensorDataset(torch.arange(10.0).reshape(5, 2), torch.arange(5))
    assert_same(list(fb.Loader(pairs, 2, num_workers=0)), list(DataLoader(pairs, 2)))
    x, y = next(iter(loader(pairs)))
    assert isinstance(x, np.ndarray) and y.tolist() == [0, 1, 2, 3]


def test_the_main_example_gives_channels_last_tensors_with_their_labels(tmp_path):
    ds = fb.read_images(photos(tmp_path), transform=fb.RandomResizedCrop(64, flip=True))
    for batch in fb.Loader(ds, batch_size=8, shuffle=True, device="cpu"):
        assert batch["image"].shape == (8, 3, 64, 64) and batch["image"].dtype == torch.uint8
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        assert [ds.classes[n] for n in batch["label"]] == [path[0] for path in batch["path"]]


@dataclasses.dataclass
class Padded:
    tokens: torch.Tensor
    texts: list


def pad(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.ones(n) for n in samples], batch_first=True)
    return {"padded": Padded(tokens, list(map(str, samples)))}


def test_device_moves_every_tensor_that_a_collate_fn_made():
    (batch,) = fb.Loader([1, 3, 2], 3, collate_fn=pad, device="meta", num_workers=0)
    assert batch["padded"].tokens.is_meta and batch["padded"].tokens.shape == (3, 3)
    assert batch["padded"].texts == ["1", "3", "2"]


@pytest.mark.parametrize("workers", [0, 1])
def test_against_a_mock_gpu_each_tensor_is_pinned_and_copied_before_training_gets_it(
    monkeypatch, workers
):
    calls = collections.defaultdict(list)

    def noting(name):
        def method(tensor, *arguments, **options):
            calls[tensor.data_ptr()].append(name)
            return tensor

        return method

    monkeypatch.setattr(torch, "empty", lambda *_, device: Mock(device=torch.device(device)))
    for name in ("Stream", "device", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for name in ("pin_memory", "to", "record_stream"):
        monkeypatch.setattr(torch.Tensor, name, noting(name))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with fb.Loader(
        [{"n": n, "s": "s"} for n in range(5)], 2, device="cuda", num_workers=workers
    ) as on:
        kept = [batch["n"] for _ in range(2) for batch in on]
    assert [batch.tolist() for batch in kept] == [[0, 1], [2, 3], [4]] * 2
    assert all(calls[batch.data_ptr()] == ["pin_memory", "to", "record_stream"] for batch in kept)
    assert torch.cuda.Stream.call_count == 1
    assert torch.cuda.Stream().synchronize.call_count >= len(kept)


class OwnBatch:
    device = None

    def to(self, device):
        self.device = device
        return self


def odd_batch(samples):
    rows = torch.eye(3)
    packed = torch.nn.utils.rnn.pack_sequence([rows, rows[:2]])
    return {"packed": packed, "own": OwnBatch(), "coo": rows.to_sparse()}


def test_what_has_its_own_way_to_move_is_moved_that_way():
    batch = next(iter(fb.Loader([1], 1, collate_fn=odd_batch, device="meta", num_workers=0)))
    assert batch["packed"].data.is_meta and batch["packed"].batch_sizes.tolist() == [2, 2, 1]
    assert batch["own"].device.type == "meta" and batch["coo"].is_meta


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(fb.ForebayError, match="cannot use device='cuda:99'"):
        next(iter(fb.Loader(range(4), 2, device="cuda:99", num_workers=0)))


def test_samples_of_different_shapes_are_named_with_the_fix():
    with pytest.raises(fb.ForebayError, match=r"row 1 .*\(3,\).*collate_fn"):
        epoch(loader([{"x": np.ones(2)}, {"x": np.ones(3)}]), "x")


def test_map_batches_keeps_the_parts_of_a_batch_of_two_apart():
    pairs = fb.from_sequence([{"views": (np.full(2, n), np.full(2, -n))} for n in (1, 2)])
    (batch,) = loader(pairs.map_batches(lambda batch: batch))
    assert [view.tolist() for view in batch["views"]] == [[[1, 1], [2, 2]], [[-1, -1], [-2, -2]]]


@pytest.mark.slow
def test_kept_batches_are_writable_and_never_overwritten_under_a_low_descriptor_limit():
    code = """
        import resource, numpy as np
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        ds = fb.from_sequence(range(5000)).map(lambda n: np.full(17_000, n, np.int32))
        kept = list(fb.Loader(ds, 1, output="numpy", num_workers=2))
        for batch in kept:
            batch += 1
        assert all((batch == n + 1).all() for n, batch in enumerate(kept))
        print(len(kept), "torch" in sys.modules)
    """
    assert finish(start(code))[0] == "5000 False\n"


@pytest.mark.slow
def test_a_view_of_a_batch_keeps_its_memory_from_reuse():
    ds = fb.from_sequence(range(60)).map(lambda n: np.full(20_000, n))
    kept = [b[0, 5:7] for n, b in enumerate(loader(ds, 1, num_workers=1)) if n % 20 == 0]
    assert [view.tolist() for view in kept] == [[0, 0], [20, 20], [40, 40]]


def test_batches_arrive_when_shared_memory_has_no_room_for_them():
    code = """
        import resource, signal, numpy as np
        def make(n):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            return np.full(100_000, n)
        ds = fb.from_sequence(range(6)).map(make)
        print([int(b.sum()) for b in fb.Loader(ds, 2, output="numpy", num_workers=1)])
    """
    assert finish(start(code))[0] == "[100000, 500000, 900000]\n"


@pytest.mark.parametrize(
    "wrong", [{"batch_size": 0}, {"shuffle_bytes": "plenty"}, {"shuffle_bytes": None}]
)
def test_a_wrong_argument_raises_a_public_error(wrong):
    with pytest.raises(fb.UsageError, match=next(iter(wrong))):
        loader(range(4), **wrong)
