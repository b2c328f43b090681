"""Draws docs/jobs.svg: real jobs under default torch, tuned torch and fastcollate."""

import matplotlib.pyplot as plt
from tables import gain, stock, tuned

from fastcollate._bench.workload import OURS
from fastcollate._progress import duration

JOBS = {
    "image-train": "JPEG folder, ImageNet augmentation",
    "image-cifar": "CIFAR augmentation",
    "job-seq2seq": "Hugging Face tokens, padded",
    "job-pairs": "Blocks of a token file",
    "job-graphs": "PyG graphs",
    "job-frame": "DataFrame rows",
    "job-windows": "Time-series windows",
    "job-patches": "MONAI 3D patches",
    "job-own-collate": "Your own collate function",
}
_COLOURS = {"torch, default": "#c3c9d2", "torch, tuned allocator": "#6e7b8f", OURS: "#d1495b"}
_COLUMNS = 3


def _draw_job(panel, title, workload):
    theirs = stock(workload), tuned(stock(workload))
    lengths = [each["seconds"] for each in (*theirs, workload["contenders"][OURS])]
    labels = [duration(each).replace("us", "\N{MICRO SIGN}s") for each in lengths]
    for index, each in enumerate(theirs):
        labels[index] += f", {gain(each['our_speedup'])} ours"
    bars = panel.barh(list(_COLOURS), lengths, 0.8, color=list(_COLOURS.values()))
    panel.bar_label(bars, labels, padding=4)[-1].set(color="#a82a3c", fontweight="bold")
    panel.set(xlim=(0, 1.65 * max(lengths)), ylim=(2.7, -0.5))
    panel.set_title(title, loc="left", fontsize=10.5, pad=4)
    for label in panel.texts:
        label.set_in_layout(False)
    return bars


def draw(results, path):
    """Of the jobs that `results` has. Its own white ground keeps it readable on a dark page."""
    names = [name for name in JOBS if name in results]
    if not names:
        return
    plt.rcParams.update({"svg.hashsalt": "", "font.size": 9})
    rows = -(-len(names) // _COLUMNS)
    figure, panels = plt.subplots(
        rows, _COLUMNS, figsize=(10, 0.9 + 1.1 * rows), layout="constrained", squeeze=False
    )
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    for panel in panels.flat:
        panel.axis("off")
    for panel, name in zip(panels.flat, names, strict=False):
        bars = _draw_job(panel, JOBS[name], results[name])
    cores = results[names[0]]["machine"]["cpus"]
    heading = f"Time to load a batch on {cores} cores, with no training step. Shorter is faster"
    figure.suptitle(heading, x=0.012, ha="left", fontweight="bold", fontsize=12)
    figure.legend(
        bars, list(_COLOURS), loc="outside lower left", ncols=3, frameon=False, fontsize=10.5
    )
    figure.savefig(path, facecolor="white", metadata={"Date": None})
    plt.close(figure)
