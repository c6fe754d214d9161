"""Plot KL divergence against model size."""

from pathlib import Path
from typing import Any

PEER_STYLES = {
    "llama.cpp": ("#d55e00", "s"),
    "bitsandbytes": ("#009e73", "^"),
    "hqq": ("#cc79a7", "D"),
    "torchao": ("#7f7f7f", "v"),
}
LOWBIT_COLOR = "#0072b2"


def plot_results(results: dict[str, dict[str, Any]], title: str, output_path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()

    def draw_series(
        names: list[str], label: str, color: str, marker: str, annotate_below: bool = False, **style: Any
    ) -> None:
        points = sorted((results[name]["bytes"] / 2**20, results[name]["kl"], name) for name in names)
        if not points:
            return
        axes.plot(*list(zip(*points, strict=True))[:2], marker, color=color, label=label, **style)
        for size_mib, kl, name in points:
            text_position = {"xytext": (-6, -6), "ha": "right"} if annotate_below else {"xytext": (6, 0)}
            text = name.removeprefix(f"{label}-")
            axes.annotate(text, (size_mib, kl), textcoords="offset points", size=7, color=color, **text_position)

    draw_series(
        [name for name in results if name.startswith("bits=")],
        "hf-lowbit, bit budget",
        LOWBIT_COLOR,
        "o-",
        annotate_below=True,
    )
    qtype_names = [f"sym_int{bits}" for bits in range(3, 9) if f"sym_int{bits}" in results]
    draw_series(qtype_names, "hf-lowbit, named qtype", LOWBIT_COLOR, "o:", markerfacecolor="white")
    for family, style in PEER_STYLES.items():
        draw_series([name for name, row in results.items() if row["family"] == family], family, *style)
    axes.set(yscale="log", xlabel="Model size, MiB", ylabel="KL divergence from fp32 (lower is better)", title=title)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.08)
    axes.grid(alpha=0.25)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kl"}):
        figure.savefig(output_path, metadata={"Date": None} if output_path.suffix == ".svg" else None)
