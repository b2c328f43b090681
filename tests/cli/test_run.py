"""``fastcollate run``, on scripts in the usual styles, against plain Python."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow
RUN = "-m", "fastcollate", "run"
ROWS = """
import sys, torch
from torch.utils.data import DataLoader, Dataset

class Rows(Dataset):
    def __init__(self):
        self.x = torch.arange(512.0).view(64, 8) / 512
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        return {"x": self.x[index], "labels": self.x[index, 0]}

def was_optimized():
    return "fastcollate._run" in sys.modules

torch.manual_seed(0)
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, script=None, **variables):
        if script is not None:
            (tmp_path / "train.py").write_text(ROWS + textwrap.dedent(script))
        environment = os.environ | variables
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, *arguments], timeout=170, **options)

    return run


def assert_runs_alike(python, script, *launcher, lines=lambda text: text):
    theirs = python(*launcher, "train.py", script=script)
    ours = python(*launcher, *RUN, "train.py")
    assert (ours.returncode, theirs.returncode) == (0, 0), ours.stderr
    assert lines(ours.stdout) == lines(theirs.stdout) != lines("")
    assert ours.stderr.count("fastcollate: the run took") == 1
    assert "native: its __getitem__" in ours.stderr, ours.stderr
    return ours


@pytest.mark.parametrize("start", [("train.py",), ("-m", "train")])
def test_script_keeps_its_arguments_output_and_status(python, start):
    script = """
    class Mine(DataLoader):
        pass
    loader = Mine(rows := Rows(), 16, shuffle=True)
    print(__name__, sys.argv, sys.path, [batch["labels"].sum() for batch in loader])
    print(type(loader), loader.dataset is rows, hasattr(loader, "state_dict"), sorted(vars(loader)))
    print(__import__("inspect").getfullargspec(DataLoader.__init__)[:4])
    sys.exit(7)
    """
    arguments = "--quiet", "-m", "two words", "--check", "-h"
    theirs = python(*start, *arguments, script=script)
    ours = python(*RUN, "--check", "2", *start, *arguments)
    assert (ours.returncode, ours.stdout) == (7, theirs.stdout)
    assert re.search(
        r"loader made at .*train.py, line 20:\n  dataset: Rows\n    native", ours.stderr
    )
    assert "Waiting for its 4 batches" in ours.stderr


def test_report_can_be_left_out_and_says_when_loading_is_no_bottleneck(python):
    script = "import time; list(DataLoader(Rows(), 16)); time.sleep(3)"
    assert "not the bottleneck" in python(*RUN, "train.py", script=script).stderr
    assert python(*RUN, "--quiet", "train.py").stderr == ""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_signal_reaches_the_script_and_its_own_sitecustomize_runs(python, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("print('mine', flush=True)")
    (tmp_path / "dies.py").write_text(
        "import os, sys; assert 'torch' not in sys.modules; os.kill(os.getpid(), 15)"
    )
    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    ended = python(*RUN, "dies.py", PYTHONPATH=paths)
    assert (ended.returncode, ended.stdout) == (-signal.SIGTERM, "mine\n" * 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((), "expected a script"), (("--cache", "900TB", "train.py"), "900,000.0 GB were asked for")],
)
def test_bad_arguments_are_refused_before_the_script_starts(python, arguments, words):
    ended = python(*RUN, *arguments, script="print('started')")
    assert (ended.returncode, ended.stdout, words in ended.stderr) == (1, "", True)


def test_loader_and_dataset_are_freed_as_without_us(python):
    script = """
    import gc, weakref
    gc.disable()
    for refers_to_its_loader in False, True:
        loader = DataLoader(rows := Rows(), 16)
        rows.loader = loader if refers_to_its_loader else None
        for _ in range(2):
            print(len(list(loader)), gc.collect() * 0)
        list(loader)
        alive = weakref.ref(rows)
        del rows, loader
        if refers_to_its_loader:
            gc.collect()
        print(alive() is None)
    """
    ended = python(*RUN, "train.py", script=script)
    assert ended.stdout == "4 0\n4 0\nTrue\n" * 2
    assert "Waiting for its 24 batches" in ended.stderr


def test_spawned_workers(python):
    script = """
    if __name__ == "__main__":
        loader = DataLoader(Rows(), 16, True, num_workers=1, multiprocessing_context="spawn")
        print([batch["labels"] for batch in loader])
    """
    assert_runs_alike(python, script)


def test_torchrun(python):
    script = """
    torch.distributed.init_process_group("gloo")
    sampler = torch.utils.data.DistributedSampler(rows := Rows())
    sums = [batch["x"].sum().item() for batch in DataLoader(rows, 16, sampler=sampler)]
    sys.stdout.write(f"{sums}\\n")
    torch.distributed.destroy_process_group()
    """
    launcher = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    assert_runs_alike(python, script, *launcher, lines=lambda text: sorted(text.splitlines()))


def test_lightning_starts_the_script_again_for_each_rank(python):
    pytest.importorskip("lightning")
    script = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)
        def train_dataloader(self):
            return DataLoader(Rows(), 16, shuffle=True)
        def training_step(self, batch, _):
            loss = (self.layer(batch["x"])[:, 0] - batch["labels"]).square().mean()
            sys.stdout.write(f"loss {self.global_rank} {loss.item()}\\n")
            sys.stderr.write(f"rank {self.global_rank}: {was_optimized()}\\n")
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, **options)
    trainer.fit(Model())
    """
    ours = assert_runs_alike(python, script, lines=lambda text: sorted(re.findall("loss.*", text)))
    assert "rank 1: True" in ours.stderr


def test_trainer(python):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    script = """
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            loss = (super().forward(x)[:, 0] - labels).square().mean()
            print("loss", loss.item())
            return {"loss": loss}

    options = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", remove_unused_columns=False, **options)
    transformers.Trainer(Model(8, 1), arguments, train_dataset=Rows()).train()
    """
    assert_runs_alike(python, script, lines=lambda text: re.findall("^loss.*", text, re.M))
