"""A run from a checkpoint sees the batches that the unbroken run saw after it."""

import pytest
import torch
from torch.utils import data as stock
from torch.utils.data import IterableDataset

from fastcollate import DataLoader
from resuming import PERSISTENT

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


def draw(_):
    return torch.rand(1)


class CallsSuper(DataLoader):
    def __iter__(self):
        return super().__iter__()

    def state_dict(self):
        return super().state_dict()


def fit(folder, loader, start=None, limit=None):
    """Returns the first number of each batch that a run trains on."""
    lightning = pytest.importorskip("lightning.pytorch")

    class Noting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch[0].item())
            return self.weight * torch.rand(())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = lightning.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=3
    )
    lightning.Trainer(
        accelerator="cpu", max_epochs=2, limit_train_batches=limit, callbacks=saver, logger=False
    ).fit(model := Noting(), loader, ckpt_path=start)
    return model.seen


def distributed(**options):
    return DataLoader(range(6), sampler=stock.DistributedSampler(range(6), 1, 0), **options)


LOADERS = {
    "stream": (lambda: DataLoader(Unsized()), None),
    "stream in a worker": (lambda: DataLoader(Unsized(), num_workers=1), None),
    "limited stream": (lambda: DataLoader(Unsized()), 5),
    "stream that draws": (lambda: DataLoader(range(6), sampler=Unsized(), collate_fn=draw), None),
    "stateful sampler": (lambda: DataLoader(range(6), sampler=Stateful()), None),
    "limited": (lambda: DataLoader(range(10), shuffle=True), 6),
    "limited, persistent": (lambda: DataLoader(range(10), collate_fn=draw, **PERSISTENT), 6),
    "subclass": (lambda: CallsSuper(range(10), shuffle=True), 6),
    "subclass, stream": (lambda: CallsSuper(Unsized()), None),
    "distributed": (distributed, None),
    "distributed, in a worker": (lambda: distributed(num_workers=1), None),
}


@pytest.mark.parametrize("name", LOADERS)
def test_resuming_at_a_step(name, tmp_path):
    make, limit = LOADERS[name]
    unbroken = fit(tmp_path, make(), limit=limit)
    for step in (3, 6):
        assert fit(tmp_path, make(), tmp_path / f"step={step}.ckpt", limit) == unbroken[step:]


@pytest.mark.parametrize("changed", [{"batch_size": 2}, {"dataset": range(9)}])
@pytest.mark.parametrize("step", [3, 6])
def test_resuming_with_other_batches_starts_a_new_epoch(changed, step, tmp_path):
    fit(tmp_path, DataLoader(range(6)))
    loader = DataLoader(**{"dataset": range(6)} | changed)
    with pytest.warns(UserWarning, match="from another loader.*A new epoch begins"):
        seen = fit(tmp_path, loader, tmp_path / f"step={step}.ckpt")
    assert seen[0] == 0


def test_manuals_way_to_resume_with_torchs_loader(tmp_path):
    fit(tmp_path, DataLoader(range(6)))
    checkpoint = torch.load(tmp_path / "step=6.ckpt")
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, tmp_path / "plain.ckpt")
    assert fit(tmp_path, stock.DataLoader(range(6)), tmp_path / "plain.ckpt") == list(range(6))
