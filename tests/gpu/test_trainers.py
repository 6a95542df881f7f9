"""Trainers on a real GPU, in a process group of NCCL's."""

import pytest

from tests.ranks.launch import flat, torchrun


@pytest.mark.parametrize("trainer", ["lightning", "transformers", "accelerate"])
def test_a_trainer_sees_every_sample_and_resumes(tmp_path, trainer):
    pytest.importorskip(trainer)
    on_gpu = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo"}
    seen = torchrun("on_gpu", 1, tmp_path, trainer, **on_gpu)
    (whole,) = seen["whole"]
    assert seen["backend"] == ["nccl"]
    assert sorted(flat(whole[:5])) == sorted(flat(whole[5:])) == list(range(40))
    assert seen["resumed"] == [whole[3:]]
