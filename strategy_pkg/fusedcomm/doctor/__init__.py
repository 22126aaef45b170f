"""`fusedcomm doctor`: what is installed, whether collectives work, and how fast."""

import os

from fusedcomm.doctor import machine
from fusedcomm.doctor.machine import Finding


def examine(ranks: int) -> int:
    """Prints the findings. The exit status is 1 if any is a problem."""
    findings = machine.findings()
    if not any(finding.cure for finding in findings):
        from fusedcomm.doctor import trial  # which needs all that has just been checked

        findings += trial.as_launched() if _launched() else trial.on_new_ranks(ranks)
    problems = [finding for finding in findings if finding.cure]
    rank = int(os.environ["RANK"]) if _launched() else 0
    shown = (
        findings if rank == 0 else [p._replace(topic=f"rank {rank}: {p.topic}") for p in problems]
    )
    for finding in shown:
        print(_line(finding), flush=True)
    if rank == 0:
        print(f"Problems found: {len(problems)}." if problems else "No problems found.")
    return int(bool(problems))


def _launched() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)


def _line(finding: Finding) -> str:
    line = f"{'PROBLEM' if finding.cure else 'ok':8}{finding.topic:15} {finding.text}"
    return f"{line}\n{'':8}{'cure':15} {finding.cure}" if finding.cure else line
