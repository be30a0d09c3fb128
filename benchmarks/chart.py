"""Draws the README's chart from the table that `benchmarks.peers` prints.

python -m benchmarks.chart < docs/performance.md > docs/speed.svg
"""

import re
import sys

import matplotlib
import numpy as np
from matplotlib.figure import Figure

MEASURES = ("Decode", "Prefill of 512", "Decode after 2,048")
KINDS = ("bfloat16", "int8", "int4")


def main() -> None:
    rows = re.findall(
        r"^\| (.+?) \| ([\d.]+) \| llama.cpp \w+ \| ([\d.]+) \|", sys.stdin.read(), re.M
    )
    rates = {measure: (float(ours), float(theirs)) for measure, ours, theirs in rows}
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxllama"})
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for ax, measure in zip(figure.subplots(1, len(MEASURES)), MEASURES, strict=True):
        ours, theirs = zip(*(rates[f"{measure}, {kind}"] for kind in KINDS), strict=True)
        places = np.arange(len(KINDS))
        ax.bar_label(ax.bar(places - 0.2, ours, 0.4, color="#1f6feb", label="jaxllama"), fmt="%.0f")
        ax.bar_label(ax.bar(places + 0.2, theirs, 0.4, color="#aaa", label="llama.cpp"), fmt="%.0f")
        ax.set(title=f"{measure}, tokens/s", xticks=places, xticklabels=KINDS, yticks=[])
        ax.margins(y=0.15)
        ax.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(sys.stdout, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
