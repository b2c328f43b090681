"""Lightning puts the loader's state in its checkpoints, and so resumes mid-epoch."""

import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import fastcollate


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        return torch.randn(16) + index / 256, torch.tensor([index / 256])


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 1))
        self.losses = []

    def training_step(self, batch):
        features, targets = batch
        loss = nn.functional.mse_loss(self.layers(features), targets)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def train(seed, checkpoint=None, callbacks=()):
    torch.manual_seed(seed)
    model = Regression()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        logger=False,
    )
    loader = fastcollate.DataLoader(Noisy(), 32, shuffle=True, num_workers=2)
    trainer.fit(model, loader, ckpt_path=checkpoint)
    return model.losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(
            0, callbacks=[ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=4)]
        )
        # The seed no longer matters, since the checkpoint holds the random state.
        for step in (12, 16):  # in the middle of the second epoch, and its last
            assert train(1, f"{folder}/step={step}.ckpt") == unbroken[step:]
    print(f"{len(unbroken)} identical losses, resumed at two steps")
