"""A report as text."""

from collections.abc import Sequence

from ....runtime.log import format_bytes
from ...output import count, table
from ..period import Period
from .report import OURS, Report, Result


def render(report: Report, periods: Sequence[Period]) -> str:
    settings = report.settings
    fresh = _section(report.fresh, "As a job meets it: the first save or restore of new processes", "")
    steady = _section(report, "In long-lived processes", " after a warm-up")
    advice = [
        f"  saving {period.saving}: checkpoint_period_seconds={period.seconds:.0f}, "
        f"which loses {period.lost_share:.2%} of the time"
        for period in periods
    ]
    return "\n".join(
        [
            report.title,
            report.directory,
            "",
            *(fresh if settings.fresh else ()),
            *steady,
            f"Bytes and requests are from {report.counted_by}. Memory is the most that one host added.",
            f"With {periods[0].failures_per_day:g} failure(s) a day:",
            *advice,
        ]
    )


def _section(report: Report, title: str, after: str) -> list[str]:
    results, settings = report.results(), report.settings
    ours = {result.operation: result.job.seconds for result in results if result.contender == OURS}
    header = ["", "", "seconds", "range", "x ours", "pause", "bytes", "requests", "memory"]
    if settings.hosts > 1:
        header += ["bytes a host", "slowest host"]
    rows = [_row(result, ours[result.operation])[: len(header)] for result in results]
    heading = f"{title}; medians of {count(settings.repeats, 'round')}{after}"
    return [heading, *table([header, *rows], "<<" + ">" * len(header)), ""]


def _row(result: Result, our_seconds: float) -> list[str]:
    job, moved = result.job, [host.bytes_moved for host in result.hosts]
    return [
        str(result.operation) if result.contender == OURS else "",
        result.contender,
        f"{job.seconds:.3f}",
        f"{result.least_seconds:.2f}-{result.most_seconds:.2f}",
        f"{job.seconds / our_seconds:.2f}",
        f"{job.pause_seconds:.3f}" if result.operation.kind == "save" else "",
        format_bytes(job.bytes_moved),
        f"{job.requests:,.0f}",
        format_bytes(job.peak_memory_bytes),
        f"{format_bytes(min(moved))} - {format_bytes(max(moved))}",
        f"{result.slowest_host} ({result.hosts[result.slowest_host].transfer_seconds:.2f} s)",
    ]
