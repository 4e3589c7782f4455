"""A benchmark's report as text."""

from typing import Any

from jiuzhang_cli.inspection.tables import table

HEADINGS = ["", "engine", "unit", "typical", "p50", "p95", "p99", "samples", "tokens/s", "over jz", "of limit"]


def result_row(result: dict[str, Any]) -> list[str]:
    figures = (result[key] for key in ("typical", "p50", "p95", "p99"))
    return [
        *(result[key] for key in ("name", "engine", "unit")),
        *(f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}" for figure in figures),
        str(result["samples"]),
        f"{1000 / result['typical']:.1f}" if result["unit"] == "ms/token" else "",
        f"{result['ratio']:.2f}x" if result["ratio"] else "",
        f"{result['share_of_limit']:.0%}" if result["share_of_limit"] else "",
    ]


def as_text(report: dict[str, Any]) -> str:
    lines = [table([HEADINGS, *map(result_row, report["results"])], left=3)]
    for label, levels in report.get("largest_pixel_difference", {}).items():
        lines.append(f"The picture from {label} differs from ours by at most {levels}/255.")
    for change in report.get("baseline", ()):
        verdict = "WORSE" if change["regressed"] else "ok   "
        lines.append(f"{verdict} {change['name']}: {change['percent']:+.1f}% on the baseline")
    if limits := report.get("limits"):
        bandwidth, rate = limits["bytes_per_second"] / 1e9, limits["flops_per_second"] / 1e9
        lines.append(f"limits: {bandwidth:.1f} GB/s, {rate:.0f} GFLOP/s")
    versions = ", ".join(f"{package} {number}" for package, number in report["conditions"]["versions"].items())
    lines += [f"{name}: {value}" for name, value in (report["conditions"] | {"versions": versions}).items()]
    return "\n".join(lines) + "\n"
