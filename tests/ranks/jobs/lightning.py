"""Lightning with DDP, and no adapter. A run saves after every step; others resume from those."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import forebay as fb
from tests.ranks.datasets import ids, read
from tests.ranks.jobs import FOLDER, report

rows = read(FOLDER / "csv", "csv")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch, _):
        self.trained.append(ids(batch))
        return self.layer(batch["id"][:, None] / 100).square().mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, _):
        self.validated[-1] += ids(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(name, resume=None, saving=(), loading=None, **options):
    train = fb.Loader(rows, 10, shuffle=True, **loading or {})
    validation = fb.Loader(rows.take(21), 3)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(saving),
        callbacks=[ModelCheckpoint(FOLDER / name, save_top_k=-1, **each) for each in saving],
        **options,
    )
    trainer.fit(model := Model(), train, validation, ckpt_path=resume and FOLDER / f"{resume}.ckpt")
    report(name, model.trained)
    report(f"{name} validated", model.validated)


STEPS = {"filename": "{step}", "every_n_train_steps": 1}
fit("whole", saving=[STEPS, {"filename": "{epoch}"}])
for saved in ("step=1", "step=4", "step=5", "step=7", "step=10", "epoch=0", "epoch=1"):
    fit(saved, f"whole/{saved}")
endless = {"batches_per_epoch": 3}
fit("endless", saving=[STEPS, {"filename": "{epoch}"}], loading=endless)
for saved in ("step=4", "step=6", "epoch=0"):
    fit(f"endless {saved}", f"endless/{saved}", loading=endless)
fit("limited", saving=[STEPS], limit_train_batches=3)
for saved in ("step=3", "step=4"):
    fit(f"limited {saved}", f"limited/{saved}", limit_train_batches=3)
fit("checked", saving=[{"filename": "{step}"}], val_check_interval=2)
fit("checked step=7", "checked/step=7", val_check_interval=2)
