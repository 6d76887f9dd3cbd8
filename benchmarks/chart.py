"""Throughput against the number of distinct adapters."""

import itertools
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Results

# A contestant's label, colour and line. The colours stay apart for the colour-blind too.
STYLES = {
    "lorikeet-int4": ("Lorikeet, int4", "#00805e", ":"),
    "lorikeet-int8": ("Lorikeet, int8", "#00805e", "--"),
    "lorikeet": ("Lorikeet", "#00805e", "-"),
    "vllm-no-lora": ("vLLM, LoRA off", "#0072b2", ":"),
    "vllm": ("vLLM", "#0072b2", "-"),
    "llama-4bit": ("llama-server, 4-bit", "#d55e00", ":"),
    "llama": ("llama-server", "#d55e00", "-"),
    "peft-float32": ("PEFT, float32", "#707070", "--"),
    "peft": ("PEFT", "#707070", "-"),
}
LABEL_HEIGHT = 0.05  # as a share of the axis


def draw_chart(results: Results, caption: str, paths: list[Path]) -> None:
    """Each path's suffix chooses its format."""
    points = sorted({one.point for one in results.all if one.contestant in STYLES and not one.error}, key=int)
    lines = {
        name: [(x, speed) for x, point in enumerate(points) if (speed := results.median(name, point))]
        for name in STYLES
    }
    lines = {name: line for name, line in lines.items() if line}
    if not lines:
        return
    top, last = 1.08 * max(speed for line in lines.values() for _, speed in line), len(points) - 1

    figure = Figure(figsize=(8.6, 4.8))
    axes = figure.add_axes((0.075, 0.12, 0.665, 0.73))
    lowest_first = sorted(lines, key=lambda name: lines[name][-1][1])
    heights = _spread_out([lines[name][-1][1] / top for name in lowest_first])
    for name, height in zip(lowest_first, heights, strict=True):
        (label, colour, dashes), (xs, speeds) = STYLES[name], zip(*lines[name], strict=True)
        is_ours = name.startswith("lorikeet")
        axes.plot(
            xs, speeds, dashes, color=colour, linewidth=2.6 if is_ours else 1.6, marker="o", markersize=4
        )
        if name == "vllm-no-lora":  # It has only the first point, and is a mark to beat at all of them.
            axes.plot([0, last], [speeds[0]] * 2, dashes, color=colour, linewidth=1.6)
        text, weight = f"{speeds[-1]:.0f}  {label}", "bold" if is_ours else "normal"
        axes.text(1.0, height, text, color=colour, weight=weight, va="center", transform=axes.transAxes)

    axes.set(xlim=(-0.15, last + 0.15), ylim=(0, top), xlabel="Different adapters in the batch")
    axes.set_xticks(range(len(points)), ["none" if point == "0" else point for point in points])
    axes.tick_params(length=0, pad=6)
    axes.grid(axis="y", color="#e6e6e6")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.text(0.03, 0.935, "Output tokens a second", size=14, weight="bold")
    figure.text(0.03, 0.915, caption, size=8.5, color="#555555", va="top")
    with matplotlib.rc_context({"svg.hashsalt": ""}):  # so that the same figures give the same file
        for path in paths:
            figure.savefig(path, dpi=160, metadata={"Date": None, "Creator": None})


def _spread_out(heights: list[float]) -> list[float]:
    """Moves rising heights apart until no labels overlap."""
    heights = list(heights)
    for _, index in itertools.product(range(100), range(len(heights) - 1)):
        if (overlap := LABEL_HEIGHT - (heights[index + 1] - heights[index])) > 0:
            heights[index] = max(0, heights[index] - overlap / 2)
            heights[index + 1] = heights[index] + LABEL_HEIGHT
    return heights
