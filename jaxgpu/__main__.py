"""The command line: `python -m jaxgpu info`."""

import argparse
import sys

from jaxgpu import _info


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxgpu", description="CUDA kernels for JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="print versions, devices and the kernels in use")
    info.set_defaults(run=_info.main)
    status: int = parser.parse_args().run()
    return status


if __name__ == "__main__":
    sys.exit(main())
