"""What `fb.adapt` adds to a `transformers.Trainer`."""

from typing import Any

import torch
from accelerate.utils import find_batch_size
from transformers import DataCollatorWithPadding, default_data_collator

from forebay._errors import StateError, UsageError
from forebay.integrations.accelerator import PreparedLoader, split_batches
from forebay.loader.loader import Loader
from forebay.steps.functions import name_of

KEY = "forebay"  # The loader's state has this name among the callbacks in trainer_state.json.


class TrainerMixin:
    """Lets a `Trainer` take loaders as its datasets, and keeps their state in its checkpoints."""

    _loader_samples: int | None = None  # The size of the batch that is being evaluated.
    _collator: Any = None  # `data_collator`, as loaders are given it.

    def get_train_dataloader(self: Any) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_train_dataloader()  # type: ignore[misc]
        split_batches(loader, self.accelerator)
        self.args.per_device_train_batch_size = self._train_batch_size = loader.batch_size
        return self._prepared(loader)

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if not isinstance(given, Loader):
            return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]
        return self.get_test_dataloader(given)

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)  # type: ignore[misc]
        split_batches(test_dataset, self.accelerator)
        self.args.per_device_eval_batch_size = test_dataset.batch_size
        return self._prepared(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]
        return dataloader  # Its state has been loaded.

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, PreparedLoader):
            return int(super().num_examples(dataloader))  # type: ignore[misc]
        loader = dataloader.loader
        if loader._options.sampler is None and loader._options.batches_per_epoch is None:
            return loader._dataset.count()
        return len(loader) * _global_batch(loader)

    def evaluation_loop(self: Any, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataloader, PreparedLoader):
            self.gather_function = self._gather  # The loop puts its own back when it ends.
        return super().evaluation_loop(dataloader, *arguments, **options)  # type: ignore[misc]

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        samples = find_batch_size(inputs)
        found = super().prediction_step(model, inputs, *arguments, **options)  # type: ignore[misc]
        self._loader_samples = None if found[0] is None else samples
        return found

    def _gather(self: Any, values: Any) -> Any:
        """Gather values from all ranks, cutting a short batch's loss to the batch's real size.

        Trainer gathers a step's loss first, and repeats it for a full batch.
        """
        samples = self._loader_samples
        self._loader_samples = None
        if samples is not None and isinstance(values, torch.Tensor):
            values = values[:samples]
        return self.accelerator.gather_for_metrics(values, self.args.eval_use_gather_object)

    def _prepared(self: Any, loader: Loader) -> PreparedLoader:
        if loader._options.uneven:
            raise UsageError(
                "Trainer needs the same number of steps on every rank. Leave out uneven=True: with "
                "a batch_size of 2 or more, each sample still comes once."
            )
        if loader._options.batches_per_epoch is None and loader._dataset._source.tokenizes:
            with loader._together():
                loader._dataset.count()  # Trainer needs `len`, which never tokenises.
        return PreparedLoader(loader, None, self._collator_for(loader))  # Trainer moves each batch.

    def _collator_for(self: Any, loader: Loader) -> Any:
        """What the loader must collate with, or None if it does the right thing as it is."""
        collator = self.data_collator
        own = loader._options.collate_fn
        if collator is default_data_collator or collator == own:
            return None
        # A collator's attention_mask or labels would let packed documents see each other.
        if own is None and (loader._options.pad is not None or loader._dataset._source.packings):
            if collator == DataCollatorWithPadding(self.processing_class):
                return None
            raise UsageError(
                f"the Loader packs or pads its batches, and data_collator={name_of(collator)} "
                "would make them anew. Leave out data_collator=."
            )
        if own is not None:
            if collator == DataCollatorWithPadding(self.processing_class):
                return None  # Trainer makes this one itself when it is given none.
            raise UsageError(
                f"the Loader has collate_fn={name_of(own)} and the Trainer has data_collator="
                f"{name_of(collator)}, and only one can make the batches. Leave out collate_fn=, "
                "or give both the same function."
            )
        # A loader starts its workers again for another object, so keep it between evaluations.
        if getattr(self._collator, "data_collator", None) is not collator:
            self._collator = self._get_collator_with_removed_columns(collator)
        return self._collator

    def _save_checkpoint(self: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(loader := self.train_dataset, Loader):
            saved = {"global_batch": _global_batch(loader), "loader": loader.state_dict()}
            self.state.stateful_callbacks[KEY] = saved
        return super()._save_checkpoint(*arguments, **options)  # type: ignore[misc]

    def _load_callback_state(self: Any) -> None:
        """Trainer calls this when it has read a checkpoint's state."""
        saved = self.state.stateful_callbacks.pop(KEY, None)
        super()._load_callback_state()  # type: ignore[misc]
        if not isinstance(loader := self.train_dataset, Loader) or self.args.ignore_data_skip:
            return
        advice = "or set ignore_data_skip=True to go on from the start of the epoch."
        if saved is None:
            raise StateError(f"this checkpoint holds no loader's state. Use another, {advice}")
        if saved["global_batch"] != (now := _global_batch(loader)):
            raise StateError(
                f"the global batch was {saved['global_batch']} and is now {now}, and Trainer "
                f"counts its epochs in steps. Choose a batch_size that restores it, {advice}"
            )
        loader.load_state_dict(saved["loader"])


def _global_batch(loader: Loader) -> int:
    return loader.batch_size * loader._options.ranks().world_size
