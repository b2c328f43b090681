"""A framework's loops see the same batches and random numbers with our loader as with torch's."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data as stock

import fastcollate
from support import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ROWS, BATCH_SIZE = 14, 4  # so that the last batch is short


def noisy_sample(index):
    draws = torch.tensor([torch.rand(()), np.random.rand(), random.random()], dtype=torch.float32)
    return {"x": draws + index, "labels": index}


class Noisy(stock.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return noisy_sample(index)


class NoisyStream(stock.IterableDataset):
    def __iter__(self):
        worker = stock.get_worker_info()
        share = range(worker.id, ROWS, worker.num_workers) if worker else range(ROWS)
        return map(noisy_sample, share)


def optimized(*arguments, **options):
    return fastcollate.optimize(stock.DataLoader(*arguments, **options))


def seed_everything():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


@pytest.fixture(
    params=[{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent workers"],
)
def workers(request):
    return request.param


@pytest.fixture(params=[Noisy, NoisyStream])
def check(request, workers):
    """Compares what ``run(make_loader)`` returns, and the generators after it, with torch's."""

    def outcome(run, loader_class):
        def make_loader(shuffle=False):
            options = {"shuffle": shuffle and request.param is Noisy} | workers
            return loader_class(request.param(), batch_size=BATCH_SIZE, **options)

        seed_everything()
        return run(make_loader), noisy_sample(0)

    def compare(run):
        expected = outcome(run, stock.DataLoader)
        assert len(expected[0]["seen"]) >= ROWS / BATCH_SIZE
        for loader_class in (fastcollate.DataLoader, optimized):
            assert_same(outcome(run, loader_class), expected)

    return compare


class Model(torch.nn.Module):
    """It draws in every mode, so that a draw of the loader's at another moment shows."""

    def __init__(self):
        super().__init__()
        self.linear, self.seen = torch.nn.Linear(3, 1), []

    def forward(self, x, labels):
        self.seen.append({"x": x.clone(), "labels": labels.clone()})
        logits = self.linear(x + torch.rand(3))[:, 0]
        return {"loss": (logits - labels).square().mean(), "logits": logits}

    def record(self, results):
        return {"seen": self.seen, "weight": self.linear.weight.detach(), "results": results}


@pytest.mark.parametrize("given_by", ["argument", "hook"])
@pytest.mark.parametrize("loop", ["fit", "validate", "test", "predict"])
def test_lightning(check, loop, given_by, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"])

        def test_step(self, batch):
            self.validation_step(batch)

        def predict_step(self, batch):
            return self.model(**batch)["logits"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    def run(make_loader):
        class Data(lightning.LightningDataModule):
            """Lightning records the arguments of loaders that are made here, to rebuild them."""

            def train_dataloader(self):
                return make_loader(shuffle=True)

            def val_dataloader(self):
                return make_loader()

            test_dataloader = predict_dataloader = val_dataloader

        module = Module()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        if given_by == "hook":
            data = [Data()]
        else:
            data = [make_loader(shuffle=True), make_loader()] if loop == "fit" else [make_loader()]
        rounds = 1 if loop == "fit" else 2
        return module.model.record([getattr(trainer, loop)(module, *data) for _ in range(rounds)])

    check(run)


@pytest.mark.parametrize("dispatches", [False, True])
def test_accelerate_trains_and_evaluates(check, dispatches):
    accelerate = pytest.importorskip("accelerate")

    def run(make_loader):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatches)
        accelerator, model = accelerate.Accelerator(cpu=True, dataloader_config=config), Model()
        optimizer, gathered = torch.optim.SGD(model.parameters(), 0.001), []
        model, optimizer, training, evaluation = accelerator.prepare(
            model, optimizer, make_loader(shuffle=True), make_loader()
        )
        for _ in range(2):
            for batch in training:
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for batch in evaluation:
                    pair = model(**batch)["logits"], batch["labels"]
                    gathered.append(accelerator.gather_for_metrics(pair))
        return model.record(gathered)

    check(run)


@pytest.mark.parametrize("given", ["its parts", "the loader", "the prepared loader"])
def test_hugging_face_trainer_evaluates_and_predicts(check, workers, given, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    def run(make_loader):
        loader, model = make_loader(), Model()
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
            per_device_eval_batch_size=BATCH_SIZE,
            **{f"dataloader_{name}": value for name, value in workers.items()},
        )
        trainer = transformers.Trainer(
            model, arguments, data_collator=loader.collate_fn, eval_dataset=loader.dataset
        )
        if given != "its parts":
            own = loader if given == "the loader" else trainer.accelerator.prepare(loader)
            trainer.get_eval_dataloader = trainer.get_test_dataloader = lambda dataset=None: own
        losses = [trainer.evaluate()["eval_loss"] for _ in range(2)]
        predictions, labels, _ = trainer.predict(loader.dataset)
        return model.record([losses, predictions, labels])

    check(run)
