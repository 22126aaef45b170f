"""The `fusedcomm` command. Each subcommand imports only what it needs."""

import argparse
import sys


def main() -> int:
    parser = argparse.ArgumentParser("fusedcomm")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check this machine, or under torchrun the cluster")
    doctor.add_argument("--ranks", type=int, default=2, help="how many to start, if not launched")
    status = commands.add_parser("status", help="show where your jobs on this machine are")
    status.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()

    if args.command == "status":
        from fusedcomm.watch.status import show

        return show(args.json)

    if not 1 <= args.ranks <= 16:
        doctor.error(f"--ranks must be from 1 to 16, not {args.ranks}")

    from fusedcomm.doctor import examine

    return examine(args.ranks)


if __name__ == "__main__":
    sys.exit(main())
