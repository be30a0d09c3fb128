"""Draws the README's chart from the manual's table of ratios.

python -m benchmarks.chart < docs/performance.md > docs/speed.svg
"""

import re
import sys

import matplotlib
import numpy as np
from matplotlib.figure import Figure

KERNELS = "AVX2"
MEASURES = ("Decode, 1 row", "Decode, 8 rows", "Decode, 32 rows", "Prefill of 512")
KINDS = ("bfloat16", "int8", "int4")
COLORS = {"360M": "#8ab4f8", "1.7B": "#1f6feb"}


def read_ratios(manual: str, model: str, measure: str) -> np.ndarray:
    """The medians, the lowest and the highest, with a column for each kind."""
    (row,) = re.findall(rf"^\| {model} \| {KERNELS} \| {measure} \|(.+)", manual, re.M)
    cells = [re.findall(r"[\d.]+", cell) for cell in row.split("|")[: len(KINDS)]]
    # A single round has no range.
    return np.array([cell * 3 if len(cell) == 1 else cell for cell in cells], float).T


def main() -> None:
    manual, places = sys.stdin.read(), np.arange(len(KINDS))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxllama"})
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    for ax, measure in zip(figure.subplots(2, 2, sharey=True).flat, MEASURES, strict=True):
        for shift, (model, color) in zip((-0.2, 0.2), COLORS.items(), strict=True):
            median, low, high = read_ratios(manual, model, measure)
            spread = median - low, high - median
            bars = ax.bar(places + shift, median, 0.4, yerr=spread, color=color, label=model)
            ax.bar_label(bars, fmt="%.2f")
        ax.axhline(1, color="#777", linestyle="--", linewidth=1)
        ax.set(title=measure, xticks=places, xticklabels=KINDS)
        ax.margins(y=0.15)
        ax.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Tokens/s over the faster peer's", fontsize="medium")
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(sys.stdout, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
