"""The Hugging Face Trainer over a `datasets` dataset, with batches from `optimize`.

The Trainer builds its own loader, so it is given the optimized one's dataset and collate function.
"""

import random
import tempfile
import time

import datasets
import tokenizers
import transformers
from torch.utils.data import DataLoader

import fastcollate


def make_dataset(count, longest):
    draw = random.Random(0)
    rows = [
        [draw.randrange(1, 100) for _ in range(draw.randrange(4, longest))] for _ in range(count)
    ]
    masks = [[1] * len(row) for row in rows]
    return datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": masks, "labels": rows})


def usual_collator():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    return transformers.DataCollatorForSeq2Seq(tokenizer)


def optimized(dataset, collator):
    fast = fastcollate.optimize(DataLoader(dataset, collate_fn=collator))
    return fast.dataset, fast.collate_fn


def make_trainer(dataset, collator, directory, **options):
    transformers.set_seed(0)
    sizes = {"vocab_size": 100, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(bos_token_id=1, eos_token_id=1, **sizes)
    )
    arguments = transformers.TrainingArguments(
        directory, num_train_epochs=2, logging_steps=1, save_strategy="no", use_cpu=True, **options
    )
    return transformers.Trainer(model, arguments, collator, dataset)


def losses(dataset, collator, directory):
    trainer = make_trainer(dataset, collator, directory, dataloader_num_workers=2)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def seconds_to_load(dataset, collator, directory):
    """The second epoch of the Trainer's own loader."""
    trainer = make_trainer(dataset, collator, directory, per_device_train_batch_size=32)
    loader = trainer.get_train_dataloader()
    for _ in range(2):
        start = time.perf_counter()
        for batch in loader:
            batch["labels"].max()
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        usual = make_dataset(64, 30), usual_collator()
        ours = losses(*optimized(*usual), directory)
        assert ours == losses(*usual, directory)

        usual = make_dataset(2048, 1024), usual_collator()
        gain = seconds_to_load(*usual, directory) / seconds_to_load(*optimized(*usual), directory)
        assert not fastcollate.stats()["fallbacks"]
    print(f"{len(ours)} identical losses. Its loader is {gain:.0f} times as fast")
