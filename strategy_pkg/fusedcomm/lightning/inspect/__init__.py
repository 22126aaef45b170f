"""`fusedcomm inspect`: what a checkpoint or a rescue folder holds, without running any of it."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from fusedcomm.lightning.inspect.examining import Report, examine
from fusedcomm.lightning.rescue.folder import files_in
from fusedcomm.watch.words import plain

_MOST_NAMES = 3


def show(path: str, devices: int | None, as_json: bool) -> int:
    """The exit status is 1 unless some file is whole and finite."""
    paths = [path]
    if (folder := Path(path)).is_dir():  # those among which ckpt_path="last" chooses
        found = [*(file.path for file in files_in(folder)), *sorted(folder.glob("last*.ckpt"))]
        paths = list(map(str, found or sorted(folder.glob("*.ckpt"))))
    reports = [examine(each, devices) for each in paths]
    reports.sort(key=lambda report: -1 if report.step is None else report.step, reverse=True)
    if as_json:
        print(json.dumps({"checkpoints": list(map(asdict, reports))}, indent=2))
    elif reports:
        print("\n\n".join("\n".join(map(plain, _lines(report))) for report in reports))
    else:
        print(plain(f"{path} holds no checkpoint."), file=sys.stderr)
    return int(not any(report.whole and report.finite for report in reports))


def _lines(report: Report) -> list[str]:
    doubt = "unknown" if report.whole is None else "no"
    rows = [("whole", "yes" if report.whole else f"{doubt}: {report.trouble}")]
    if report.finite is not None:
        names, more = report.not_finite[:_MOST_NAMES], len(report.not_finite) - _MOST_NAMES
        spoilt = ", ".join(map(repr, names)) + f" and {more} more" * (more > 0)
        rows.append(("finite", "yes" if report.finite else f"no: {spoilt}"))
        batch = f", after {report.batches} of its batches" if report.batches else ""
        rows += [
            ("position", f"step {report.step}, in epoch {report.epoch}{batch}"),
            ("logical ranks", str(report.logical_ranks or "unknown")),
            ("saved on", f"{report.devices} devices" if report.devices else "another strategy"),
            ("global batch", str(report.global_batch or "unknown")),
        ]
    if report.resume is not None:
        rows.append(("resume", report.resume.does))
        rows += [("not exact", reason) for reason in report.resume.inexact]
        rows += [("exact", "yes, as far as the file can tell")] * report.resume.is_exact
    return [report.path, *(f"  {topic:15}{text}" for topic, text in rows)]
