"""One pytest report out of the reports of all ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import pytest

from shardwise.comm.diagnosis import name_ranks

SIZE_FIXTURE = "_shardwise_ranks"

# Once a test has failed on one rank, the others get this long to finish it.
GRACE_SECONDS = 5.0

Packed = list[dict[str, Any]]
"""One rank's reports of a test (setup, call, teardown), in the form that can be sent."""


def size_of(item: pytest.Item) -> int | None:
    """The world size that a marked test asks for."""
    return item.callspec.params.get(SIZE_FIXTURE) if hasattr(item, "callspec") else None


def timeout_of(item: pytest.Item) -> float:
    marker = item.get_closest_marker("ranks")
    return float((marker and marker.kwargs.get("timeout")) or item.config.getini("ranks_timeout"))


def pack(config: pytest.Config, reports: Sequence[pytest.TestReport]) -> Packed:
    return [config.hook.pytest_report_to_serializable(config=config, report=report) for report in reports]


def raised(packed: Packed) -> bool:
    """Whether the rank left the test by an error, so that others may be left waiting."""
    return any(data["outcome"] == "failed" or "wasxfail" in data for data in packed)


def merge(item: pytest.Item, by_rank: Mapping[int, Packed], trouble: str = "") -> list[pytest.TestReport]:
    """A report for each phase. `trouble` says why some ranks never reported."""
    phases: dict[str, dict[int, pytest.TestReport]] = defaultdict(dict)
    for rank, packed in sorted(by_rank.items()):
        for data in packed:
            # The hook changes its argument.
            report = item.config.hook.pytest_report_from_serializable(config=item.config, data=deepcopy(data))
            phases[report.when][rank] = report
    merged = [_worst(phases[when]) for when in ("setup", "call", "teardown") if when in phases]
    if not trouble:
        return merged
    if not any(map(raised, by_rank.values())):
        return [_report(item, "setup"), _report(item, "call", trouble), _report(item, "teardown")]
    for report in merged:
        report.sections.append(("The other ranks", trouble))
    return merged


def publish(item: pytest.Item, reports: Sequence[pytest.TestReport]) -> None:
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _worst(reports: Mapping[int, pytest.TestReport]) -> pytest.TestReport:
    """A test that only some ranks skip has passed."""
    worst = max(reports.values(), key=lambda r: (r.failed, hasattr(r, "wasxfail") and r.skipped, r.passed))
    worst.duration = max(report.duration for report in reports.values())
    worst.sections = [
        (f"{title} on rank {rank}", text) for rank, r in reports.items() for title, text in r.sections
    ]
    if worst.failed:
        alike = defaultdict(list)
        for rank, report in reports.items():
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                alike[str(crash or report.longrepr)].append(rank)
        first, *others = alike.values()
        worst = _with_ranks(worst, first)
        worst.sections[:0] = [(f"Failure on {name_ranks(r)}", reports[r[0]].longreprtext) for r in others]
    return worst


def _with_ranks(report: pytest.TestReport, ranks: list[int]) -> pytest.TestReport:
    failure: Any = report.longrepr
    if getattr(failure, "reprcrash", None) is None:
        report.longrepr = f"{name_ranks(ranks)}: {failure}"
    else:
        failure.reprcrash.message = f"{name_ranks(ranks)}: {failure.reprcrash.message}"
        failure.addsection(f"Failed on {name_ranks(ranks)}", "")
    return report


def _report(item: pytest.Item, when: Any, failure: str | None = None) -> pytest.TestReport:
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(
        item.nodeid, item.location, keywords, "failed" if failure else "passed", failure, when
    )
