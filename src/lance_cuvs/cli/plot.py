"""The pictures that `--plot` draws."""

from pathlib import Path
from typing import Any

from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.uris import require_writable


class Plot:
    """A plot to be saved in a file. Make it before the search, so a bad path fails at once."""

    def __init__(self, path: Path) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise InvalidArgumentError(
                "--plot needs matplotlib; run `pip install matplotlib`, or install lance-cuvs-core "
                "with its extra, lance-cuvs-core[plot]."
            ) from error
        self._path, self._figure = path, Figure(figsize=(10, 4), dpi=150, layout="constrained")
        if (
            path.is_dir()
            or path.suffix[1:].lower() not in self._figure.canvas.get_supported_filetypes()
        ):
            raise InvalidArgumentError(
                f"{path} cannot hold a plot; name a .png, .svg or .pdf file."
            )
        require_writable(path.absolute().parent)

    def draw(
        self, curve: list[dict[str, Any]], target: float, enough: int | None, sizes: list[int]
    ) -> None:
        left, right = self._figure.subplots(1, 2)
        curve = sorted(curve, key=lambda row: row["nprobes"])
        nprobes = [row["nprobes"] for row in curve]
        left.plot(nprobes, [row["recall"] for row in curve], "o-", label="recall")
        left.plot(nprobes, [row["scanned"] for row in curve], ".-", label="share of rows scanned")
        outcome = "not reached" if enough is None else f"reached at {enough}"
        left.axhline(target, color="grey", linestyle="--", label=f"target {target:g}, {outcome}")
        left.set(title="Recall", xlabel="nprobes", xscale="log", ylim=(0, 1.03))
        left.set_xticks(nprobes, [str(each) for each in nprobes])
        left.minorticks_off()
        self._figure.legend(loc="outside lower left", ncols=3, frameon=False)

        right.stairs(sorted(sizes, reverse=True), fill=True)
        right.axhline(sum(sizes) / len(sizes), color="grey", linestyle="--", label="mean")
        right.set(title="Partition sizes", xlabel="partitions, largest first", ylabel="rows")
        right.set_xlim(0, len(sizes))
        right.locator_params(integer=True)
        right.legend()
        self._save()

    def draw_tuning(self, timed: list[tuple[str, dict[str, Any]]], target: float) -> None:
        axes = self._figure.subplots()
        for name in dict(timed):
            rows = [row for label, row in timed if label == name]
            times, recalls = ([row[key] for row in rows] for key in ("milliseconds", "recall"))
            axes.plot(
                times, recalls, "o", label=f"{name}, {rows[0]['bytes_per_row']:,} bytes a row"
            )
        axes.axhline(target, color="grey", linestyle="--", label=f"target {target:g}")
        axes.set(title="Recall against time", xlabel="milliseconds a query", ylabel="recall")
        axes.set_xlim(left=0)
        self._figure.legend(loc="outside right upper", frameon=False)
        self._save()

    def _save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._figure.savefig(self._path)
