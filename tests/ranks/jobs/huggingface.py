"""Hugging Face's Trainer, then Accelerate."""

import random

import torch
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments, default_data_collator

import forebay as fb
from tests.ranks.datasets import ids, read
from tests.ranks.jobs import FOLDER, report

rows = read(FOLDER / "csv", "csv").select("id")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.trained = torch.nn.Linear(1, 1), []

    def forward(self, id, labels, noise):
        logits = self.layer(id[:, None] / 100 + noise[:, None].float())
        if not self.training:
            return {"loss": id.float().mean(), "logits": logits}
        self.trained.append(id.tolist())
        return {"loss": logits.square().mean(), "logits": logits}


def train(name, resume=None, adapt=fb.adapt, size=10, seed=0, **options):
    def example(row):
        return {**row, "labels": row["id"], "noise": random.random()}

    def metrics(found):
        return {"ids": found.label_ids.tolist()}

    data = rows.map(example)
    arguments = TrainingArguments(
        FOLDER / name, use_cpu=True, ddp_backend="gloo", num_train_epochs=3, learning_rate=0.01,
        save_steps=1, save_strategy="no" if resume else "steps", report_to=[], disable_tqdm=True,
        **options,
    )  # fmt: skip
    trainer = Trainer(
        model := Model(),
        arguments,
        train_dataset=fb.Loader(data, size, shuffle=True, seed=seed, num_workers=0),
        eval_dataset=fb.Loader(data.take(21), 4, num_workers=0),
        compute_metrics=metrics,
    )
    try:
        adapt(trainer).train(resume and str(FOLDER / resume))
    except (TypeError, fb.StateError) as error:
        return report(name, f"{type(error).__name__}: {error}")
    report(name, model.trained)
    report(f"{name} weight", model.layer.weight.item())
    return trainer


def accelerate(name, resume=False):
    accelerator = fb.adapt(Accelerator(cpu=True, gradient_accumulation_steps=2))
    model = torch.nn.Linear(1, 1)
    model, optimizer, loader, validation = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        fb.Loader(rows, 10, shuffle=True),
        fb.Loader(rows.take(21), 4),
    )
    seen, synced, batches = [], [], loader
    if resume:
        accelerator.load_state(FOLDER / "accelerate-state")
        batches = accelerator.skip_first_batches(loader, 2)
    for _ in range(3 - resume):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["id"][:, None] / 100).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            seen.append(ids(batch))
            synced.append(accelerator.sync_gradients)
            if len(seen) == 7 and not resume:
                accelerator.save_state(FOLDER / "accelerate-state")
    report(name, seen)
    report(f"{name} synced", synced)
    report(f"{name} gathered", [ids(accelerator.gather_for_metrics(each)) for each in validation])
    report(f"{name} plain", list(map(ids, Accelerator(cpu=True).prepare(fb.Loader(rows, 10)))))
    accelerator.wait_for_everyone()


def gather_without_adapt():
    accelerator = Accelerator(cpu=True)
    batches = accelerator.prepare(fb.Loader(rows.take(21), 4))
    report("gathered", [ids(accelerator.gather_for_metrics(batch)) for batch in batches])


def collated(name, data_collator, collate_fn=None):
    data = rows.take(21).map(lambda row: {"id": row["id"], "unused": "text"})
    batches = fb.Loader(data, 4, collate_fn=collate_fn, num_workers=1)
    arguments = TrainingArguments(FOLDER / name, use_cpu=True, ddp_backend="gloo", report_to=[])
    trainer = fb.adapt(Trainer(Model(), arguments, data_collator=data_collator))
    try:
        report(name, trainer.predict(batches).label_ids.tolist())
    except fb.ForebayError as error:
        report(name, str(error))
    return batches


def label(samples):
    numbers = default_data_collator(samples)["id"]
    return {"id": numbers, "labels": numbers + 100 * len(samples[0]), "noise": 0 * numbers}


gather_without_adapt()  # First, since `adapt` would have prepared Accelerate for it.
report("after the collator", sorted(next(iter(collated("collator", label)))))
collated("one collator twice", label, label)
collated("two collators", label, lambda samples: samples)
trainer = train("whole")
report("evaluation", trainer.evaluate())
report("predictions", trainer.predict(trainer.eval_dataset).label_ids.tolist())
for step in (4, 5, 7):
    train(f"step={step}", f"whole/checkpoint-{step}")
train("accumulated", gradient_accumulation_steps=2)
train("accumulated step=4", "accumulated/checkpoint-4", gradient_accumulation_steps=2)
train("other seed", "whole/checkpoint-7", seed=1)
train("other size", "whole/checkpoint-7", size=5)
train("not adapted", adapt=lambda trainer: trainer)
accelerate("accelerate")
accelerate("accelerate resumed", resume=True)
