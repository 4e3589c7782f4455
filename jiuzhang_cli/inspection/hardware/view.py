"""An estimate as text."""

from collections.abc import Mapping

from jiuzhang_cli.inspection.hardware.cards import HERE
from jiuzhang_cli.inspection.hardware.estimate import Estimate, bound
from jiuzhang_cli.inspection.tables import table, wrapped
from jiuzhang_cli.units import format_bytes

WAYS = {
    "resident": "with every weight resident",
    "staged": "with one stage's weights at a time",
    "streamed": "with weights streamed at every step",
}


def estimate_text(estimate: Estimate, runs: Mapping[str, int], residency: str, peak_bytes: int) -> str:
    """Lay out an estimate, with a row for each stage. `runs` counts each stage's iterations."""
    rows = [["stage", "bound by", "runs", "each", "estimate"]]
    for name, causes in estimate.stages.items():
        seconds = sum(causes.values())
        rows.append([name, _bound_text(causes), str(runs[name]), _duration(seconds / runs[name]), _duration(seconds)])
    rows.append(["all", _bound_text(estimate.causes), "", "", _duration(sum(estimate.causes.values()))])

    place = "this machine" if estimate.hardware == HERE else estimate.hardware
    verdict = f"it fits {WAYS[residency]}" if estimate.fits else "it does not fit"
    memory = f"The peak is {format_bytes(peak_bytes)}, in a budget of {format_bytes(estimate.budget_bytes)}."
    opening = wrapped(f"On {place} {verdict}.") + wrapped(memory)
    return "\n".join([opening, table(rows, left=2), wrapped(_caveat(estimate, residency))])


def _caveat(estimate: Estimate, residency: str) -> str:
    basis = "rates measured just now" if estimate.hardware == HERE else "the card's published peaks"
    text = f"This is an estimate, from each step's FLOPs and bytes and {basis}."
    if estimate.load_seconds is None:
        return text + " Reading weights from the disk is not counted."
    how_often = "once" if residency == "resident" else "for each request"
    return text + f" Uploading the weights adds {_duration(estimate.load_seconds)} {how_often}, and any disk's time."


def _bound_text(causes: dict[str, float]) -> str:
    cause = bound(causes)
    return f"{cause} ({causes[cause] / sum(causes.values()):.0%})"


def _duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
