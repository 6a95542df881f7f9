"""Batches on a real GPU: whole, safe from the copies that run ahead, and in flat memory."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import forebay as fb
from tests.data import photos
from tests.language.texts import documents, tokenizer, write_texts

GPU = "cuda"
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def filled(count, size=2**18):
    """Sample n holds nothing but n."""
    return fb.from_sequence(range(count)).map(lambda n: np.full(size, n, np.float32))


def assert_same_on_both(dataset, size, column, **options):
    on_gpu = [batch[column] for batch in fb.Loader(dataset, size, device=GPU, **options)]
    on_cpu = [batch[column] for batch in fb.Loader(dataset, size, **options)]
    assert on_gpu and all(each.is_cuda for each in on_gpu)
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False, check_stride=True)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "steps",
    [
        [],
        FLOATS,
        [*FLOATS, v2.RandomErasing(0.7, value=(1, 2, 3))],
        [*FLOATS, v2.RandomErasing(0.7, value="random")],
        [fb.Normalize(MEAN, STD, "bfloat16")],
        [fb.Normalize(MEAN, STD, "float16")],
    ],
)
def test_images_are_as_on_the_cpu(tmp_path, steps, workers):
    dataset = fb.read_images(photos(tmp_path, 40), [fb.RandomResizedCrop(96), *steps])
    assert_same_on_both(dataset, 8, "image", shuffle=True, num_workers=workers)


def test_rows_of_a_table_are_as_on_the_cpu(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((5000, 16), np.float32))
    dataset = fb.read_numpy(tmp_path / "x.npy")
    (column,) = dataset[0]
    assert_same_on_both(dataset, 64, column, shuffle=True)


def test_sparse_and_packed_batches_arrive():
    def collate(samples):
        rows = torch.eye(3)
        packed = torch.nn.utils.rnn.pack_sequence([rows, rows[:2]])
        return {"packed": packed, "coo": rows.to_sparse(), "csr": rows.to_sparse_csr()}

    for batch in fb.Loader(range(8), 1, collate_fn=collate, device=GPU, num_workers=0):
        assert batch["packed"].data.is_cuda and batch["packed"].batch_sizes.is_cpu
        for name in ("coo", "csr"):
            assert batch[name].is_cuda and batch[name].to_dense().trace().item() == 3


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_later_copy_does_not_overwrite_a_batch_that_the_gpu_has_yet_to_read(workers, own_stream):
    seen = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in fb.Loader(filled(200), 1, device=GPU, num_workers=workers):
            torch.cuda._sleep(20_000_000)  # Python drops the batch long before the GPU reads it.
            seen.append(torch.stack(batch.aminmax()))
        assert torch.stack(seen).tolist() == [[n, n] for n in range(200)]


def test_cuda_graphs_can_be_captured_while_batches_are_copied():
    growing = fb.from_sequence(range(60)).map(lambda n: np.full(2**18 * (n + 1), n, np.float32))
    for number, batch in enumerate(fb.Loader(growing, 1, device=GPU, num_workers=2)):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = batch[0, :4].clone()
            for _ in range(500):
                total += 1
        graph.replay()
        assert total.tolist() == [number + 500] * 4
    assert number == 59


def test_a_closed_loader_leaves_nothing_on_the_gpu():
    before = torch.cuda.memory_allocated()
    for _ in range(5):
        with fb.Loader(filled(64), 4, device=GPU, num_workers=1) as loader:
            assert next(iter(loader)).is_cuda
    assert torch.cuda.memory_allocated() <= before


def test_only_a_few_batches_are_on_the_gpu_at_once():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for batch in fb.Loader(filled(1024), 16, device=GPU, num_workers=4):
        torch.cuda._sleep(50_000_000)
        torch.cuda.synchronize()
        size = batch.nbytes
    assert torch.cuda.max_memory_allocated() - before <= 8 * size


def test_flash_attention_keeps_packed_documents_apart(tmp_path):
    attention = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
    tokens = fb.read_jsonl(write_texts(tmp_path, documents(40, 20))).tokenize(tokenizer())
    vectors = torch.randn(400, 2, 64, device=GPU, dtype=torch.float16)
    batch = next(iter(fb.Loader(tokens.pack(256, flash=True), 4, device=GPU)))
    values = vectors[batch["input_ids"][0]]
    edges = [batch[f"{name}_{side}"] for name in ("cu_seq_lens", "max_length") for side in "qk"]
    together = attention(values, values, values, *edges)
    starts = (batch["position_ids"][0] == 0).nonzero()[1:, 0].tolist()
    pieces = [piece.transpose(0, 1) for piece in values.tensor_split(starts)]
    alone = [torch.nn.functional.scaled_dot_product_attention(*[piece] * 3) for piece in pieces]
    assert len(pieces) > 4
    torch.testing.assert_close(together, torch.cat(alone, 1).transpose(0, 1), atol=0.01, rtol=0)
