"""Lightning on two copies of a model of two ranks each."""

import lightning
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy

import forebay as fb
from tests.ranks.jobs import report


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained = torch.nn.Linear(1, 1), []

    def configure_model(self):
        pass

    def training_step(self, batch, _):
        self.trained.append(batch.tolist())
        return self.layer(batch[:, None] / 100).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(**options):
    trainer = lightning.Trainer(
        accelerator="cpu", devices=4, max_epochs=2, logger=False, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing=False, **options,
    )  # fmt: skip
    trainer.fit(model := Model(), fb.Loader(range(40), 5, shuffle=True, num_workers=0))
    return model


report("mesh", fit(strategy=ModelParallelStrategy(2, 2)).trained)
model = fit(strategy="ddp", overfit_batches=1)
report("overfit", model.trained)
# The strategy itself needs a GPU. This is the part of its set-up that asks the loader.
strategy = DeepSpeedStrategy.__new__(DeepSpeedStrategy)
strategy._lightning_module = model
report("deepspeed's batch size", strategy._auto_select_batch_size())
