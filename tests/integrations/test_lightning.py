"""A run from a checkpoint sees the batches that the unbroken run saw after it."""

import pytest
import torch
from torch.utils.data import IterableDataset

from fastcollate import DataLoader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(range(6))


class Stateful(Unsized):
    place = 0

    def __len__(self):
        return 6

    def __iter__(self):
        for place in range(self.place, 6):
            self.place = (place + 1) % 6  # Lightning never asks past the last
            yield place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: DataLoader(Unsized()), None),
        (lambda: DataLoader(Unsized(), num_workers=1), None),
        (lambda: DataLoader(range(6), sampler=Unsized()), None),
        (lambda: DataLoader(range(6), sampler=Stateful()), None),
        (lambda: DataLoader(range(10), shuffle=True), 6),
    ],
    ids=["stream", "stream in a worker", "unsized sampler", "stateful sampler", "limited"],
)
def test_resuming_at_a_step(make, limit, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Noting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch.item())
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(start=None):
        saver = lightning.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3
        )
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            limit_train_batches=limit,
            callbacks=saver,
            logger=False,
        ).fit(model := Noting(), make(), ckpt_path=start)
        return model.seen

    unbroken = fit()
    for step in (3, 6):
        assert fit(tmp_path / f"step={step}.ckpt") == unbroken[step:]
