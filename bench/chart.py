"""Draws docs/everyday.svg: the gain on each everyday loader, against default and tuned torch."""

import statistics

import matplotlib.pyplot as plt
from tables import gain, gains_of

# For each column, its groups of loaders. The names leave out "everyday-".
COLUMNS = (
    {
        "JPEG files, with 2 workers": {
            "large-jpeg": "ImageNet steps, files of 110 kB",
            "rotation": "Rotation and colour jitter",
            "affine": "Affine and colour jitter",
            "trivial": "TrivialAugmentWide",
            "deit": "DeiT transform",
            "preset": "weights.transforms()",
            "lanczos": "Lanczos resize",
            "frame": "DataFrame of paths",
            "frame-jitter": "DataFrame of paths, jitter",
            "helper": "Helper with try and except",
            "wrapper": "Wrapper over ImageFolder",
            "lambda": "Lambda in the Compose",
            "mixup": "MixUp in collate_fn",
            "timm": "timm's dataset",
            "hugging-face": "Hugging Face with_transform",
            "views": "Eight views of each image",
            "masks": "Image with a PNG mask",
        },
        "CIFAR, with 2 workers": {"cifar-erasing": "RandomErasing", "cifar-auto": "AutoAugment"},
    },
    {
        "Arrays and tables, with no workers": {
            "tensors": "x[i], y[i]",
            "cast": "torch.tensor(x[i])",
            "iloc": "df.iloc[i]",
            "encodings": "Lists of tokens",
            "windows": "Windows of a series",
            "npy": "A .npy file for each sample",
            "hdf5": "HDF5 rows",
            "negatives": "Negative sampling",
        },
        "Later epochs with cache=": {
            "cache-train": "ImageNet steps",
            "cache-jitter": "Rotation and colour jitter",
            "cache-png": "PNG files",
            "cache-camera": "12-megapixel photographs",
        },
        "Code that runs as before": {
            "albumentations": "OpenCV and albumentations",
            "webdataset": "A webdataset stream",
            "tokenizer": "A tokenizer in __getitem__",
            "audio": "WAV files",
            "pickles": "torch.load for each sample",
        },
    },
)
_LARGEST = 100  # A longer bar is cut here.


def _draw_column(panel, groups, gains):
    labels, headings = [], []
    for heading, loaders in groups.items():
        headings.append(len(labels))
        labels.append(heading)
        for name, label in loaders.items():
            default, tuned = (min(each, _LARGEST) for each in gains[name])
            bar = panel.barh(len(labels), default - 1, 0.7, 1, color="#d1495b")
            (mark,) = panel.plot(tuned, len(labels), "|", color="#1c2430", ms=9, mew=1.6)
            place = 1.1 * max(default, tuned, 1), len(labels)
            panel.text(*place, gain(gains[name][0]), va="center_baseline")
            labels.append(label)
    panel.set(xscale="log", xlim=(0.85, 2.6 * _LARGEST), ylim=(len(labels) - 0.4, -0.5))
    ticks = 1, 2, 5, 10, 30, 100
    panel.set_xticks(ticks, [f"{tick}\N{MULTIPLICATION SIGN}" for tick in ticks])
    texts = [tick.label1 for tick in panel.set_yticks(range(len(labels)), labels)]
    for row in headings:
        texts[row].set_fontweight("bold")
    panel.tick_params(which="both", length=0)
    panel.spines[:].set_visible(False)
    panel.set_axisbelow(True)
    panel.grid(axis="x", color="#e3e6ea")
    return bar, mark


def draw(results, path):
    """Draws nothing unless `results` has every loader. A white ground suits dark pages too."""
    names = [name for groups in COLUMNS for loaders in groups.values() for name in loaders]
    workloads = [results.get(f"everyday-{name}") for name in names]
    if not all(workloads):
        return
    gains = dict(zip(names, map(gains_of, workloads), strict=True))
    plt.rcParams.update({"svg.hashsalt": "", "font.size": 9.5})
    figure, panels = plt.subplots(1, len(COLUMNS), figsize=(10.5, 5.4), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    for panel, groups in zip(panels, COLUMNS, strict=True):
        handles = _draw_column(panel, groups, gains)
    median = gain(statistics.median(default for default, _ in gains.values()))
    cores = workloads[0]["machine"]["cpus"]
    heading = f"Loading speed with optimize(loader), on {cores} cores. The median gain is {median}"
    figure.suptitle(heading, x=0.012, ha="left", fontweight="bold", fontsize=12)
    names = "against default torch", "against torch with a tuned allocator"
    figure.legend(handles, names, loc="outside lower left", ncols=2, frameon=False)
    figure.savefig(path, facecolor="white", metadata={"Date": None})
    plt.close(figure)
