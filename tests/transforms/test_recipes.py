"""Recipes from torchvision, timm and albumentations, as users pass them."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import forebay as fb
from tests.data import finish, start
from tests.decoders.pictures import batches, coordinates, encode, images, last, photo, psnr
from tests.servers import write

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
MIDDLE = [v2.Resize(72), v2.CenterCrop(64)]


@pytest.fixture
def pets(tmp_path):
    files = {f"{n % 2}/{n}.jpg": encode(photo(120, 90 + n, n), "JPEG") for n in range(6)}
    write(tmp_path / "pets", files)
    return tmp_path / "pets"


def one_batch(dataset, **options):
    with fb.Loader(dataset, 64, **{"num_workers": 0} | options) as loader:
        (batch,) = loader
        return batch["image"], str(loader.stats())


def reference(folder, recipe):
    return torch.utils.data.default_collate(list(ImageFolder(folder, recipe)))[0]


def assert_close(ours, theirs):
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    scale = 255 / float(theirs.max() - theirs.min())
    assert psnr(ours.float().numpy() * scale, theirs.float().numpy() * scale) >= 45


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(72), v1.CenterCrop(64), v1.ToTensor(), v1.Normalize(MEAN, STD)],
        [v1.Resize((50, 60)), v1.ToTensor()],
        [v1.Resize([72], Image.BICUBIC), v1.CenterCrop(64), v1.PILToTensor()],
        [*MIDDLE, v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)],
        [*MIDDLE, *FLOATS],
        [v2.Compose(MIDDLE), v2.Compose(FLOATS), v2.ToPureTensor()],
        [v2.ToImage(), *MIDDLE, v2.ToDtype(torch.float32)],
        [*MIDDLE, v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True)],
        [*MIDDLE, *FLOATS, v2.RandomHorizontalFlip(1), v2.Normalize([1], [3])],
    ],
)
def test_a_known_recipe_is_fused_and_gives_torchvisions_batch(pets, steps):
    dataset = fb.read_images(pets, v2.Compose(steps))
    ours, stats = one_batch(dataset)
    theirs = reference(pets, v2.Compose(steps))
    assert_close(ours, theirs)
    assert ours.is_contiguous()  # As a model that calls `view` needs.
    assert "Fused for 'image': " in stats and "stopped" not in stats
    assert type(dataset[0]["image"]) is type(ImageFolder(pets, v2.Compose(steps))[0][0])


class Darker(v2.CenterCrop):
    def forward(self, image):
        return super().forward(image).point(lambda level: level // 2)


@pytest.mark.parametrize(
    ("steps", "fused", "stopper"),
    [
        ([*MIDDLE, v2.RandomInvert(1), *FLOATS], "Resize, CenterCrop", "RandomInvert"),
        ([v2.Resize(72), Darker(64), *FLOATS], "Resize", "Darker"),
        ([v2.Resize(72, max_size=80), v2.CenterCrop(64), *FLOATS], "nothing", "Resize"),
        ([*MIDDLE, v2.RandomCrop(72, 4, fill=99), *FLOATS], "Resize, CenterCrop", "RandomCrop"),
        (
            [*MIDDLE, v2.RandomCrop(72, 4, padding_mode="reflect"), *FLOATS],
            "Resize, CenterCrop",
            "RandomCrop",
        ),
        ([*MIDDLE, *FLOATS, v2.CenterCrop(80)], "Resize, CenterCrop", "CenterCrop"),
        ([v2.ToImage(), v2.Resize((9, 9), antialias=False)], "nothing", "Resize"),
        ([*MIDDLE, v1.ToTensor(), v1.Lambda(lambda it: 1 - it)], "Resize, CenterCrop", "Lambda"),
    ],
)
def test_what_is_unknown_runs_as_it_is_and_is_named(pets, steps, fused, stopper):
    ours, stats = one_batch(fb.read_images(pets, v2.Compose(steps)))
    assert_close(ours, reference(pets, v2.Compose(steps)))
    assert f"Fused for 'image': {fused}. {stopper}" in stats


def test_fuse_false_runs_the_callable_itself(pets):
    recipe = v2.Compose([*MIDDLE, *FLOATS])
    ours, stats = one_batch(fb.read_images(pets, recipe, fuse=False))
    assert torch.equal(ours, reference(pets, recipe)) and "Fused" not in stats


@pytest.mark.slow
def test_no_worker_imports_torch_for_a_known_recipe(pets):
    code = f"""
        import psutil, torch
        from torchvision.transforms import v2
        recipe = v2.Compose([
            v2.RandomResizedCrop(64), v2.RandomHorizontalFlip(), v2.RandAugment(), v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2]), v2.RandomErasing(),
        ])
        for fuse in (True, False):
            loader = fb.Loader(fb.read_images({str(pets)!r}, recipe, fuse=fuse), 2, num_workers=1)
            batch = list(loader)[0]["image"]
            workers = psutil.Process().children(recursive=True)
            has_torch = ["libtorch" in m.path for each in workers for m in each.memory_maps()]
            print(batch.dtype, any(has_torch), len(workers) > 0)
    """
    assert finish(start(code))[0] == "torch.float32 False True\ntorch.float32 True True\n"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_recipe_that_is_changed_between_epochs_takes_effect(pets, workers):
    recipe = v2.Compose([v2.RandomResizedCrop(32), *FLOATS])
    dataset = fb.read_images(pets, recipe)
    sides = []
    with fb.Loader(dataset, 6, num_workers=workers) as loader:
        for side in (32, 48, 40):
            recipe.transforms[0].size = (side, side)
            sides += [batch["image"].shape[-1] for batch in loader] + [
                dataset[0]["image"].shape[-1]
            ]
    assert sides == [32, 32, 48, 48, 40, 40]


def test_a_fused_recipe_resumes_pickles_joins_and_caches(pets):
    recipe = v2.Compose(
        [v2.RandomResizedCrop(32), v2.ColorJitter(0.4), *FLOATS, v2.RandomErasing()]
    )
    dataset = fb.read_images(pets, recipe)
    with fb.Loader(dataset, 2, shuffle=True, num_workers=0) as loader:
        states, whole = zip(*((loader.state_dict(), each["image"]) for each in loader), strict=True)
    with fb.Loader(pickle.loads(pickle.dumps(dataset)), 2, shuffle=True, num_workers=1) as loader:
        loader.load_state_dict(states[0])
        assert torch.equal(torch.cat([each["image"] for each in loader]), torch.cat(whole[1:]))
    fixed = v2.Compose([*MIDDLE, *FLOATS])
    theirs = reference(pets, fixed)
    halves = [fb.read_images(pets / name, fixed, labels=None) for name in "01"]
    assert_close(one_batch(fb.concat(halves))[0], theirs)
    assert_close(one_batch(fb.read_images(pets, fixed).cache("v1"))[0], theirs)
    assert_close(one_batch(fb.read_images(pets, fixed).select("image"))[0], theirs)
    assert_close(
        one_batch(fb.read_images(pets, MIDDLE).cache("v1").decode(image=FLOATS))[0], theirs
    )


def test_a_map_after_a_fused_recipe_gets_torchvisions_type(pets):
    dataset = fb.read_images(pets, v2.Compose([*MIDDLE, *FLOATS]))
    seen = dataset.map(lambda sample: type(sample["image"]) is tv_tensors.Image)
    assert batches(seen)[0].tolist() == [True] * 6


@pytest.mark.parametrize("erasing", [[], [v2.RandomErasing(0.7, value=(1, 2, 3))]])
@pytest.mark.parametrize("built_in", [False, True])
def test_only_bytes_go_to_a_device_and_give_the_same_floats(pets, monkeypatch, erasing, built_in):
    steps = [fb.Normalize(MEAN, STD, "bfloat16")] if built_in else FLOATS
    dataset = fb.read_images(pets, [v2.RandomResizedCrop(32), *steps, *erasing])
    on_meta, _ = one_batch(dataset, device="meta")
    on_cpu, _ = one_batch(dataset)
    assert on_meta.is_meta and (on_meta.dtype, on_meta.stride()) == (on_cpu.dtype, on_cpu.stride())
    sent = []
    move = torch.Tensor.to

    def stay(tensor, target, **options):
        if target == torch.device("meta"):
            sent.append((tensor.dtype, tensor.ndim))
            return tensor
        return move(tensor, target, **options)

    monkeypatch.setattr(torch.Tensor, "to", stay)
    kept, _ = one_batch(dataset, device="meta")
    monkeypatch.undo()
    assert [dtype for dtype, axes in sent if axes == 4] == [torch.uint8]
    torch.testing.assert_close(kept, on_cpu)


def test_timms_transforms_are_fused_as_far_as_they_are_torchvisions(pets):
    from timm.data import create_transform

    ours, stats = one_batch(fb.read_images(pets, create_transform(64)))
    assert_close(ours, reference(pets, create_transform(64)))
    assert "stopped" not in stats
    ours, stats = one_batch(fb.read_images(pets, create_transform(64, is_training=True)))
    assert "ColorJitter" in stats and "stopped" not in stats
    own = create_transform(64, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.25)
    ours, stats = one_batch(fb.read_images(pets, own))
    assert "RandomHorizontalFlip. timm's RandAugment has no" in stats
    assert ours.shape == (
        6,
        3,
        64,
        64,
    )


@pytest.mark.slow
def test_an_albumentations_compose_needs_no_wrapper(pets):
    import albumentations as a
    from albumentations.pytorch import ToTensorV2

    theirs = reference(pets, v1.Compose([v1.CenterCrop((40, 60)), v1.PILToTensor()]))
    for steps in ([], [ToTensorV2()]):
        ours, _ = one_batch(fb.read_images(pets, a.Compose([a.Crop(30, 0, 90, 40), *steps])))
        assert ours.shape == theirs.shape and ours.dtype == torch.uint8
    whole, _ = one_batch(fb.read_images(pets, fb.CenterCrop(80)))
    ours, _ = one_batch(fb.read_images(pets, [fb.CenterCrop(80), a.Compose([a.VerticalFlip(1)])]))
    assert torch.equal(ours, whole.flip(2))
    same = fb.from_sequence([{"image": encode(photo())}] * 8)
    random = same.decode(image=a.Compose([a.RandomCrop(32, 32)]))
    here, _ = one_batch(random)
    assert torch.equal(here, one_batch(random, num_workers=2)[0]) and len(here.unique(dim=0)) == 8


@pytest.mark.parametrize("crop", [fb.RandomCrop(32, 4, flip=True), fb.RandomCrop((20, 28), (0, 3))])
def test_arrays_with_the_bands_last_are_cropped_all_at_once_as_they_are_singly(tmp_path, crop):
    pixels = np.random.default_rng(0).integers(1, 256, (50, 32, 32, 3), np.uint8)
    np.savez(tmp_path / "cifar.npz", image=pixels, label=np.arange(50))
    arrays = fb.read_numpy(tmp_path / "cifar.npz")
    dataset = arrays.decode(image=crop, layout="HWC")
    (batch,) = batches(dataset)
    # Two transforms are run one image at a time.
    singly = images(arrays.decode(image=[crop, fb.CenterCrop(crop.size)], layout="HWC"))
    assert np.array_equal(last(batch["image"]), singly)
    assert np.array_equal(images(arrays.decode(image=None, layout="HWC")), pixels)
    with pytest.raises(fb.ForebayError, match='layout="HWC"'):
        batches(arrays.decode(image=crop))


@pytest.mark.parametrize("scale", [False, True])
def test_arrays_of_floats_keep_their_scale(scale):
    values = np.random.default_rng(0).random((1, 20, 24), np.float32)
    arrays = fb.from_sequence([{"image": values}] * 2)
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale), v2.Normalize([0.4], [2])]
    ours, _ = one_batch(arrays.decode(image=steps))
    torch.testing.assert_close(ours, one_batch(arrays.decode(image=steps, fuse=False))[0])
    with pytest.raises(fb.UsageError, match="fuse=False"):
        one_batch(arrays.decode(image=v2.GaussianBlur(3)), on_error="skip")


def test_the_users_own_arrays_are_never_changed():
    pixels = photo()
    arrays = fb.from_sequence([{"image": pixels}] * 2)
    inverted = images(arrays.decode(image=fb.RandomSolarize(0, p=1), layout="HWC"))
    assert np.array_equal(inverted, [255 - photo()] * 2) and np.array_equal(pixels, photo())


def test_each_part_of_a_split_can_have_its_own_transform(pets):
    train, validation = fb.read_images(pets, fb.RandomResizedCrop(32), mode="L").split(0.5, 0.5)
    fixed = validation.with_transform([fb.Resize(72), fb.CenterCrop(64)])
    whole = fb.read_images(pets, [fb.Resize(72), fb.CenterCrop(64)], mode="L")
    expected = {sample["path"]: sample["image"] for sample in whole}
    assert [sample["path"] for sample in fixed] == [sample["path"] for sample in validation]
    assert all(np.array_equal(sample["image"], expected[sample["path"]]) for sample in fixed)
    assert train[0]["image"].shape == validation[0]["image"].shape == (1, 32, 32)
    with pytest.raises(fb.ForebayError, match="no transform of its own"):
        fb.read_files(pets).with_transform(None)


def test_an_image_and_its_mask_flip_alike_around_a_colour_change():
    grid = encode(coordinates(40, 30))
    crop, flip = fb.RandomCrop(20, padding=2), fb.RandomVerticalFlip()
    pairs = fb.from_sequence([{"image": grid, "mask": grid}] * 40).decode(
        image=[crop, fb.RandomSolarize(255), flip, fb.Normalize(0, 1 / 255)], mask=[crop, flip]
    )
    (batch,) = batches(pairs)
    assert np.array_equal(batch["image"].round(), batch["mask"])
    assert set(batch["mask"][:, 1, 9, 9] > batch["mask"][:, 1, 8, 9]) == {True, False}
