"""The description of a dataset: a source, with the samples that are kept of it, and steps."""

import math
import operator
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from forebay._errors import UsageError, whole_number
from forebay._memo import Memo
from forebay.blocks.frames import source_of_object
from forebay.blocks.joined import JoinedSource
from forebay.blocks.pipeline import Pipeline
from forebay.blocks.routes import Route, file_route, route
from forebay.blocks.selections.expressions import ExpressionFilter, is_expression
from forebay.blocks.selections.filtering import Filter
from forebay.blocks.selections.picking import picked
from forebay.blocks.selections.rule import Rule, Take
from forebay.blocks.selections.selection import Selection, selections_in
from forebay.blocks.selections.splitting import LeakCheck, Share, Split
from forebay.blocks.selections.strata import Strata, Stratified
from forebay.blocks.selections.values import Values
from forebay.blocks.source import Reader, Source
from forebay.dataset.fitting import categorizing, standardizing
from forebay.dataset.history import histories, options_for
from forebay.decoders.picture import MAX_PIXELS
from forebay.fetch.client import Session
from forebay.plan.plan import Plan, make_plan
from forebay.plan.samplers import checked_weights
from forebay.samples.samples import Context
from forebay.steps.attach.attach import Attach
from forebay.steps.attach.template import Template
from forebay.steps.columns import Select, Stack
from forebay.steps.features.standardize import Standardize
from forebay.steps.functions import Map, MapBatches
from forebay.steps.step import Step, steps_that_make


class Dataset:
    """Samples that are yet to be read. Readers make one, and each method returns a new one.

    ds = fb.read_parquet("s3://shop/orders").select("price", "label")
    train, validation = ds.split(0.9, 0.1)
    """

    def __init__(self, source: Source, steps: Sequence[Step] = ()) -> None:
        self._source = source
        self._steps = tuple(steps)
        self._memo = Memo()

    def __repr__(self) -> str:
        return f"<Dataset {'.'.join(map(repr, (self._source, *self._steps)))}>"

    def _repr_html_(self) -> str:
        from forebay.display.notebook import as_html

        return as_html(self._pipeline, repr(self))

    def __getstate__(self) -> bytes:
        import cloudpickle  # So that a lambda survives a plain pickle too.

        verdicts = [selection.carried() for selection in selections_in(self._source)]
        return bytes(cloudpickle.dumps((self._source, self._steps, verdicts)))

    def __setstate__(self, state: bytes) -> None:
        source, steps, verdicts = pickle.loads(state)
        Dataset.__init__(self, source, steps)
        for selection, carried in zip(selections_in(source), verdicts, strict=True):
            if carried is not None:
                selection.memo.values["carried"] = carried

    def __copy__(self) -> "Dataset":
        return self

    def __len__(self) -> int:
        return self._source.count(quick=True)

    def __bool__(self) -> bool:
        return True  # Otherwise `if ds:` would count the samples.

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._sliced(index)
        if not hasattr(index, "__index__") or np.ndim(index):
            raise TypeError(
                f"a dataset is indexed by a number or a slice, not {index!r:.60}. See take, "
                "select and column."
            )
        if self._source.weighted and _called_by_dataloader():
            raise UsageError(
                "torch's DataLoader picks the samples itself, and would ignore the weights of a "
                "mix. Use fb.Loader, or join the datasets with fb.concat."
            )
        at = operator.index(index)
        at += self.count() if at < 0 else 0
        if at < 0 or self._source.count_up_to(at + 1) <= at:
            raise IndexError(f"there is no sample {index} among {self.count():,}.")
        plan, reader, context = self._memo.here("reader", self._open)
        if plan.fusions and (latest := self._plan()).fusions != plan.fusions:
            plan = plan._replace(steps=latest.steps)
        return next(iter(plan.run(plan.stored(reader, at), context)))

    def __iter__(self) -> Iterator[Any]:
        plan = self._plan()
        with Session() as session:
            for samples in plan.scan(file_route(plan.source, session), session, 1):
                yield from samples

    @property
    def columns(self) -> list[str]:
        """The names in a sample. After a user's function, finding them reads one."""
        columns = self._pipeline.columns()
        if columns is None:
            return list(sample) if isinstance(sample := self[0], Mapping) else []
        return list(columns)

    @property
    def classes(self) -> list[Any] | None:
        """The name of each `label`, or None if there are none."""
        return None if (classes := self._pipeline.classes()) is None else list(classes)

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each column that `categorize` or the reader has numbered, the values in order."""
        return {name: list(values) for name, values in self._pipeline.categories().items()}

    @property
    def scales(self) -> dict[str, dict[str, Any]]:
        """The "mean" and "std" of each column that `standardize` has scaled."""
        steps = histories(self._pipeline)[0].steps
        scales = [step.scales for step in steps if isinstance(step, Standardize)]
        return {name: dict(scale) for each in scales for name, scale in each.items()}

    def column(self, name: str) -> Any:
        """One column of all samples, in file order: an array of numbers, or else a list.

        weights = 1 / np.bincount(ds.column("label"))
        """
        return self._values("column").whole(name)

    def count(self) -> int:
        """The number of samples, however much must be read to know. The cache remembers it."""
        return self._source.count()

    def take(self, n: int | Sequence[int]) -> "Dataset":
        """The first `n` samples in file order, or all if there are fewer. A mix's go by weight.

        Given a list of indices, or a boolean for each sample, it takes those samples in that order.

            fold = ds.take(train_indices)
        """
        if isinstance(n, Sized) and not isinstance(n, str) and np.ndim(n):
            return Dataset(picked(self._source, n), self._steps)
        return self._keeping(Take(self._source, whole_number(n, "n")))

    def split(
        self, *fractions: float, seed: int = 0, by: str | None = None, stratify: str | None = None
    ) -> tuple["Dataset", ...]:
        """Parts of about these sizes. A sample stays in its part as files are added.

        With `by`, all samples with one value in that column are in one part. With `stratify`, the
        samples of each value in that column are divided in these fractions.

            train, validation = ds.split(0.9, 0.1, by="patient")
        """
        if len(fractions) < 2 or min(fractions) <= 0 or not math.isclose(sum(fractions), 1):
            raise UsageError(f"split needs fractions that add up to 1, not {fractions}.")
        edges = [0.0, *accumulate(fractions[:-1]), 1.0]
        seed = operator.index(seed)
        earlier = 0 if by is None else self._source.splits_by(by, seed)
        shares = [Share(*ends, seed, by, earlier) for ends in pairwise(edges)]
        if stratify is not None:
            strata = Strata(self._values("split"), _names([stratify], "stratify")[0])
            return tuple(self._keeping(Stratified(self._source, each, strata)) for each in shares)
        parts = [self._keeping(Split(self._source, share, self._steps)) for share in shares]
        if by is None or not steps_that_make(self._steps, [by]):
            return tuple(parts)
        return tuple(part._then(LeakCheck(s)) for part, s in zip(parts, shares, strict=True))

    def filter(self, fn: Any, columns: Sequence[str] | None = None) -> "Dataset":
        """The samples for which `fn` is true. It sees all columns so far, or only `columns`.

        A pyarrow expression is quicker, and skips Parquet row groups and Hive folders unread.

            ds.filter(lambda row: row["age"] >= 18, columns=["age"])
            ds.filter(pyarrow.compute.field("age") >= 18)
        """
        if is_expression(fn):
            return self._keeping(ExpressionFilter(self._source, fn, self._steps))
        names = None if columns is None else _names(columns, "filter")
        return self._keeping(Filter(self._source, fn, names, self._steps))

    def select(self, *columns: str) -> "Dataset":
        """Only these columns. Where the format allows, the others are not even fetched."""
        return self._then(Select(_listed(columns, "select")))

    def stack(self, *, dtype: Any = "float32", **matrices: Sequence[str]) -> "Dataset":
        """Replace each list of numeric columns with one matrix.

        ds.stack(x=["age", "height", "weight"]).stack(ids=["city", "job"], dtype="int64")
        """
        named = {name: _names(of, "stack") for name, of in matrices.items()}
        return self._then(Stack(named, dtype))

    def categorize(self, *, like: Any = None, **named: str | Sequence[str]) -> "Dataset":
        """Add columns that number the sorted values of others. It reads those columns now.

        A column of lists, or a list of columns, gives a multi-hot vector. `like` is a dataset, or
        its `categories`, whose numbers to use. A null or unseen value gets the number of values.

            train = train.categorize(label="species", city="city")
            test = test.categorize(label="species", city="city", like=train)
        """
        _names(list(named), "categorize")
        sources = {name: _names(of, "categorize") for name, of in named.items()}
        known = like.categories if isinstance(like, Dataset) else like
        return self._then(*categorizing(self._values("categorize"), sources, known))

    def standardize(self, *columns: str, like: Any = None) -> "Dataset":
        """Scale these columns to a mean of 0 and a deviation of 1. It reads them now.

        `like` is a dataset, or its `scales`, whose means and deviations to use.

            train = train.standardize("age", "income")
            test = test.standardize("age", "income", like=train)
        """
        known = like.scales if isinstance(like, Dataset) else like
        names = _listed(columns or [*(known or ())], "standardize")
        return self._then(standardizing(self._values("standardize"), names, known))

    def attach(
        self,
        templates: Mapping[str, Any] | None = None,
        /,
        *,
        on_missing: str = "error",
        storage_options: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> "Dataset":
        """Add a column with the bytes of the file that each sample names, for `decode` or `map`.

        A template has columns in braces, and `{folder}`, `{name}` and `{stem}` of a `path`. A
        sample whose file is absent is a bad one, or with `on_missing="keep"` gets None.

            fb.read_csv("s3://birds/train.csv").attach(image="s3://birds/images/{id:05d}.jpg")
        """
        given = {**(templates or {}), **named} if isinstance(templates, Mapping | None) else {}
        if not given:
            raise UsageError('attach needs a column, as in attach(image="images/{id}.jpg").')
        steps = []
        for column, text in given.items():
            template = Template.parse(text)
            options = storage_options
            if options is None:
                options = options_for(self._pipeline, template.folder)
            steps.append(Attach(column, template, on_missing, options))
        return self._then(*steps)

    def decode(
        self,
        transforms: Mapping[Any, Any] | None = None,
        /,
        *,
        mode: str | tuple[str, float, float] | Mapping[str, Any] | None = "RGB",
        exif: bool | Mapping[str, bool | str] = True,
        max_pixels: int = MAX_PIXELS,
        layout: str = "CHW",
        fuse: bool = True,
        **named: Any,
    ) -> "Dataset":
        """Decode the named columns as images, each with a transform or None.

        A dict names columns that cannot be keywords, such as `seg.png`. Columns are cropped and
        flipped alike. `mode` and `exif` may be dicts, by column. `layout` is that of stored arrays.
        `fuse=False` runs torchvision's transforms as they are. A column that is given `fb.Mask()`
        or `fb.Boxes()` moves with the image.

            ds.decode(image=fb.RandomResizedCrop(224, flip=True))
        """
        from forebay.dataset.decoding import decoded

        if not isinstance(transforms, Mapping | None):
            raise UsageError("decode needs a column, as in decode(image=fb.Resize(256)).")
        options: dict[str, Any] = {"mode": mode, "exif": exif, "max_pixels": max_pixels}
        options |= {"layout": layout, "fuse": fuse}
        return Dataset(*decoded(self._pipeline, {**(transforms or {}), **named}, options))

    def views(self, column: str, /, *, mode: Any = "RGB", **transforms: Any) -> "Dataset":
        """Replace a column of images with one for each transform, for one fetch. Each draws apart.

        ds.views("image", big=fb.RandomResizedCrop(224), small=fb.RandomResizedCrop(96, crops=8))
        """
        from forebay.dataset.decoding import viewed

        return Dataset(*viewed(self._pipeline, column, transforms, mode))

    def augment(
        self, fn: Callable[..., Any], columns: Sequence[str] | Mapping[str, Any]
    ) -> "Dataset":
        """Call a transform of albumentations or torchvision's v2 on an image and its annotations.

        The first column is the image, and the names of the others tell masks, boxes and the boxes'
        labels apart. A dict states them, as `decode` takes them.

            ds.augment(v2.RandomRotation(30), ["image", "mask"])
        """
        from forebay.dataset.decoding import augmented

        return Dataset(*augmented(self._pipeline, fn, columns))

    def with_transform(self, transform: Any) -> "Dataset":
        """The same samples, with this transform in the place of the last one that decodes them.

        train, validation = fb.read_images("pets", transform=augment).split(0.9, 0.1)
        validation = validation.with_transform([fb.Resize(256), fb.CenterCrop(224)])
        """
        from forebay.dataset.decoding import with_transform

        if (steps := with_transform(self._steps, transform)) is not None:
            return Dataset(self._source, steps)
        raise UsageError(
            f"{self!r} has no transform of its own to replace. Call with_transform before cache, "
            "concat or mix, or add a transform with decode."
        )

    def tokenize(
        self,
        tokenizer: Any,
        column: str | Sequence[str] = "text",
        *,
        chat_template: str | None = None,
    ) -> "Dataset":
        """Add `input_ids` and `length`, which are cached. Null and empty texts are left out.

        `tokenizer` is a name on the Hub, a tokenizer.json, or an object of tokenizers, transformers
        or tiktoken. A column of chat messages also gives `labels`, with a loss on the assistant's
        turns only. So do two columns, with a loss on the second.

            ds.tokenize("gpt2")
            ds.tokenize(tokenizer, column=("prompt", "completion"))
        """
        from forebay.dataset.language import tokenized

        return Dataset(tokenized(self._pipeline, tokenizer, column, chat_template))

    def pack(
        self,
        length: int,
        eos: int | str | None = None,
        split_documents: bool = True,
        overflow: str = "error",
        flash: bool = False,
        *,
        column: str = "input_ids",
    ) -> "Dataset":
        """Join documents with `eos` into rows of `input_ids`, `labels` and `position_ids`.

        With `split_documents=False` each stays in one row, and `overflow` says what to do with a
        longer one: "error", "split", "truncate" or "drop". With `flash`, a loader's batch is one
        flat row, with the documents' edges as flash attention takes them.

            ds.tokenize("gpt2").pack(2048)
        """
        from forebay.dataset.language import packed

        options = (length, eos, split_documents, overflow, flash, column)
        return Dataset(packed(self._pipeline, *options))

    def map(self, fn: Callable[[Any], Any]) -> "Dataset":
        """Call `fn` on each sample. In a loader it runs in workers, seeded for that sample.

        ds.map(lambda sample: (sample["image"] / 255, sample["label"]))
        """
        return self._then(Map(fn, self._pipeline.next_salt()))

    def map_batches(self, fn: Callable[[Any], Any]) -> "Dataset":
        """Call `fn` on each batch, a dict of NumPy arrays and lists. It keeps the batch's length.

        ds.map_batches(lambda batch: {**batch, "price": np.log1p(batch["price"])})
        """
        return self._then(MapBatches(fn, self._pipeline.next_salt()))

    def cache(self, name: str | None = None) -> "Dataset":
        """Keep the result of the steps so far in the machine's cache, for all jobs and epochs.

        After a user's function it needs a `name`. Changes to the function and to the values that it
        reads are seen. Change the name when files or services that it reads change.

            ds.decode(image=fb.Resize(256)).cache().decode(image=fb.RandomResizedCrop(224))
        """
        from forebay.steps.cached import Cached

        return Dataset(self._source, (Cached(self._steps, name),))

    def _then(self, *steps: Step) -> "Dataset":
        return Dataset(self._source, (*self._steps, *steps))

    def _sliced(self, index: slice) -> "Dataset":
        """The first samples can be had with no count."""
        is_start = not index.start and index.step in (None, 1) and (index.stop or 0) > 0
        if is_start and not self._source.weighted:
            return self.take(index.stop)
        return Dataset(picked(self._source, np.arange(*index.indices(self.count()))), self._steps)

    def _keeping(self, rule: Rule) -> "Dataset":
        return Dataset(Selection(self._source, rule), self._steps)

    def _values(self, user: str) -> Values:
        """The columns after the steps so far. `user` names the caller in errors."""
        return Values(self._source, self._steps, user)

    @property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self._source, self._steps)

    def _plan(self) -> Plan:
        return make_plan(self._pipeline)

    def _route(self, session: Session, shuffle: bool | str, seed: int, shuffle_bytes: int) -> Route:
        return route(self._plan().source, session, shuffle, seed, shuffle_bytes)

    def _open(self) -> tuple[Plan, Reader, Context]:
        plan = self._plan()
        session = Session()
        return plan, plan.source.reader(session), Context(session)


def concat(datasets: Sequence[Any]) -> Dataset:
    """The datasets one after another, each with its own steps. They must give the same columns.

    fb.concat([fb.read_images("2024", transform=crop), fb.read_images("2025", transform=crop)])
    """
    return Dataset(JoinedSource(_parts(datasets), None))


def mix(datasets: Sequence[Any], weights: Sequence[float] | None = None) -> Dataset:
    """A dataset from which a loader draws in these proportions, equal ones by default.

    An epoch has as many samples as all have together. Each is used up before it starts again.

        fb.mix([web, books], weights=[0.7, 0.3])
    """
    parts = _parts(datasets)
    shares = checked_weights([1] * len(parts) if weights is None else weights)
    if len(shares) != len(parts):
        raise UsageError(f"mix has {len(shares)} weights for {len(parts)} datasets.")
    return Dataset(JoinedSource(parts, (shares / shares.sum()).tolist()))


def _parts(datasets: Sequence[Any]) -> list[Pipeline]:
    if not isinstance(datasets, list | tuple) or not datasets:
        raise UsageError("give a list of one or more datasets.")
    return [
        each._pipeline if isinstance(each, Dataset) else Pipeline(source_of_object(each), ())
        for each in datasets
    ]


def _called_by_dataloader() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(f.f_globals.get("__name__") == "torch.utils.data._utils.fetch" for f, _ in frames)


def _listed(columns: Sequence[Any], user: str) -> tuple[str, ...]:
    """From names that are given one by one, or as one list."""
    is_list = len(columns) == 1 and not isinstance(columns[0], str)
    return _names(columns[0] if is_list else columns, user)


def _names(columns: Sequence[str], user: str) -> tuple[str, ...]:
    names = (columns,) if isinstance(columns, str) else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{user} needs the names of one or more columns, not {columns!r:.60}.")
    return names
