"""Draws the results as bars: a row of panels for each lane, and a column for each case."""

from typing import Any

import matplotlib.pyplot as plt

from .cases import CASES, LANES

COLOURS = {"kv-tools": "#0072b2", "NIXL": "#e69f00", "Mooncake": "#999999", "raw UCX": "#cc79a7"}
TITLES = {"host": "One host, GB/s", "tcp": "TCP, GB/s"}
BAR = 0.27


def draw_panel(axes: Any, lines: list[dict[str, Any]]) -> None:
    for place, line in enumerate(lines):
        for number, (name, speed) in enumerate(line["gb_per_s"].items()):
            axes.bar(place + (number - 1) * BAR, speed, BAR, color=COLOURS[name], label=name)
        top = max(line["gb_per_s"].values())
        axes.text(place - BAR, top, f"{line['ratio']:.2f}x", ha="center", va="bottom", fontweight="bold")
    axes.set_xticks(range(len(lines)), [f"{line['tokens']:,}" for line in lines])
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08, y=0.12)


def draw(lines: list[dict[str, Any]], path: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "peers", "font.size": 9})
    cases = list(dict.fromkeys(line["case"] for line in lines))
    size = (1 + 2.5 * len(cases), 5)
    figure, rows = plt.subplots(
        len(LANES), len(cases), figsize=size, sharey="row", squeeze=False, layout="constrained"
    )
    for lane, row in zip(LANES, rows, strict=True):
        row[0].set_ylabel(TITLES[lane])
        for case, axes in zip(cases, row, strict=True):
            draw_panel(axes, [line for line in lines if (line["case"], line["lane"]) == (case, lane)])
    for case, top, bottom in zip(cases, rows[0], rows[-1], strict=True):
        top.set_title(CASES[case].title, fontsize=10)
        bottom.set_xlabel("tokens")
    handles, names = rows[0][0].get_legend_handles_labels()
    legend = dict(zip(names, handles, strict=True))
    title = "Labels give kv-tools' speed over the faster peer's"
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False, title=title)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
