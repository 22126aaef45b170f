"""The `fusedcomm` command. Each subcommand imports only what it needs."""

import argparse
import sys

_MOST_DEVICES = 2**14


def main() -> int:
    parser = argparse.ArgumentParser("fusedcomm")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check this machine, or under torchrun the cluster")
    doctor.add_argument("--ranks", type=int, default=2, help="how many to start, if not launched")
    status = commands.add_parser("status", help="show where your jobs on this machine are")
    inspect = commands.add_parser(
        "inspect", help="show what a checkpoint holds, and if it is sound"
    )
    inspect.add_argument("path", metavar="CKPT", help="a checkpoint, or a rescue folder")
    inspect.add_argument("--devices", type=int, help="also show what a resume on so many would do")
    for command in status, inspect:
        command.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()

    if args.command == "status":
        from fusedcomm.watch.status import show as show_status

        return show_status(args.json)

    if args.command == "inspect":
        if args.devices is not None and not 1 <= args.devices <= _MOST_DEVICES:
            inspect.error(f"--devices must be from 1 to {_MOST_DEVICES}, not {args.devices}")

        from fusedcomm.lightning.inspect import show

        return show(args.path, args.devices, args.json)

    if not 1 <= args.ranks <= 16:
        doctor.error(f"--ranks must be from 1 to 16, not {args.ranks}")

    from fusedcomm.doctor import examine

    return examine(args.ranks)


if __name__ == "__main__":
    sys.exit(main())
