"""Plots every ratio of a scoreboard's JSON, one row for each group. Needs matplotlib."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    groups = json.loads(arguments.json.read_text())
    figure = Figure(figsize=(7, 0.8 + 0.24 * len(groups)), layout="tight")
    axes = figure.add_subplot(title=groups.pop("device"), xlabel="speed-up, shown up to 2")
    for name, results in reversed(groups.items()):
        exact = [rates["ratio"] for rates in results.values()]
        score, *ratios = (min(ratio, 2) for ratio in (statistics.geometric_mean(exact), *exact))
        axes.plot(ratios, [name] * len(ratios), "o", color="tab:blue", alpha=0.4, markersize=4)
        axes.plot([score], [name], "|", color="black", markersize=12)
    axes.axvline(1, color="grey", linewidth=0.8)
    figure.savefig(arguments.image, dpi=110)
