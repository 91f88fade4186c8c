"""Runs a script with every compilation going through jaxgk."""

import argparse
import pathlib
import runpy
import sys

import jaxgk


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxgk", description=__doc__)
    parser.add_argument("--memory-limit", "--memory_limit", help='the most that temporaries may take, such as "2GiB"')
    parser.add_argument("--dump-dir", "--dump_dir", help="where to write each program after each pass")
    parser.add_argument("script", type=pathlib.Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    flags = parser.parse_args()
    if not flags.script.exists():
        parser.error(f"there is no file {flags.script}")
    try:
        jaxgk.enable(memory_limit=flags.memory_limit, dump_dir=flags.dump_dir)
    except ValueError as error:
        parser.error(str(error))
    sys.argv, sys.path[0] = [str(flags.script), *flags.arguments], str(flags.script.resolve().parent)
    runpy.run_path(str(flags.script), run_name="__main__")


if __name__ == "__main__":
    main()
