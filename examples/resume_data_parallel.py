"""Data-parallel training that survives being killed. Run it again, and it goes on.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/resume_data_parallel.py FOLDER
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import DistributedSampler

import fastcollate

EPOCHS, SAVE_EVERY = 3, 5


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        return torch.randn(16) + index / 512, torch.tensor([index / 512])


def train(folder, die_at):
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    sampler = DistributedSampler(dataset := Noisy(), seed=1)
    loader = fastcollate.DataLoader(dataset, 32, sampler=sampler, num_workers=1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    first_epoch = step = 0
    if (latest := folder / "latest").exists():
        step = int(latest.read_text())
        saved = torch.load(folder / f"{step}-{rank}.pt")  # each rank has its own loader
        first_epoch = saved["epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for features, targets in loader:
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(features), targets)).backward()
            optimizer.step()
            step += 1
            print(f"rank {rank} step {step:2}: {loss.item()}\n", end="", flush=True)
            if step % SAVE_EVERY == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states | {"epoch": epoch}, folder / f"{step}-{rank}.pt")
                distributed.barrier()  # a checkpoint counts once every rank has written its own
                if rank == 0:
                    (folder / "next").write_text(str(step))
                    (folder / "next").replace(latest)
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--die-at", type=int, help="the step at which to play a pre-emption")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    distributed.init_process_group("gloo")
    train(options.folder, options.die_at)
    distributed.barrier()
    distributed.destroy_process_group()
