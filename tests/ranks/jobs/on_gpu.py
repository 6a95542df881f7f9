"""Two epochs on a GPU with the trainer that the command names, and again from the third step."""

import sys

import torch

import forebay as fb
from tests.ranks.jobs import FOLDER, report

rows = fb.from_sequence([{"id": n} for n in range(40)])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.trained = []

    def forward(self, id):
        self.trained.append(id.tolist())
        report("backend", torch.distributed.get_backend())
        return {"loss": self.layer(id[:, None] / 100).square().mean()}


def lightning(model, resume):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(LightningModule):
        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    module = Module()
    module.model = model
    saving = ModelCheckpoint(FOLDER, "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = Trainer(devices=1, strategy="ddp", max_epochs=2, logger=False, callbacks=[saving])
    loader = fb.Loader(rows, 8, shuffle=True, device="cuda")
    trainer.fit(module, loader, ckpt_path=FOLDER / "step=3.ckpt" if resume else None)


def transformers(model, resume):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(FOLDER, num_train_epochs=2, save_steps=3, report_to=[])
    trainer = Trainer(model, arguments, train_dataset=fb.Loader(rows, 8, shuffle=True))
    fb.adapt(trainer).train(resume and str(FOLDER / "checkpoint-3"))


def accelerate(model, resume):
    from accelerate import Accelerator

    accelerator = fb.adapt(Accelerator())
    prepared, loader = accelerator.prepare(model, fb.Loader(rows, 8, shuffle=True))
    if resume:
        accelerator.load_state(FOLDER / "state")
    for _ in range(2):
        for batch in loader:
            accelerator.backward(prepared(**batch)["loss"])
            if len(model.trained) == 3 and not resume:
                accelerator.save_state(FOLDER / "state")


for name in ("whole", "resumed"):
    globals()[sys.argv[2]](model := Model(), resume=name == "resumed")
    report(name, model.trained)
