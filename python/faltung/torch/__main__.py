"""Runs a Python program with its convolutions on Faltung, and prints the summary when it ends."""

import argparse
import os
import runpy
import sys

import faltung.torch


def main() -> None:
    parser = argparse.ArgumentParser("python -m faltung.torch", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="it is a module's name")
    parser.add_argument("program", nargs=argparse.PARSER, help="a script and its arguments")
    arguments = parser.parse_args()
    sys.argv = arguments.program
    program = sys.argv[0]
    if not arguments.is_module and not os.path.exists(program):
        parser.error(f"there is no file {program!r}, expected a Python script")
    faltung.torch.enable()
    try:
        if arguments.is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(program))
            runpy.run_path(program, run_name="__main__")
    finally:
        sys.stdout.flush()
        print(faltung.torch.summary(), file=sys.stderr)


if __name__ == "__main__":
    main()
