"""The `labkit` command. Imports wait for their subcommand, so that `doctor` runs when others cannot."""

import argparse
import math
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from labkit.errors import BackendError

PASSED, FAILED, REFUSED, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    arguments = _parse(argv)
    arguments.command = shlex.join(["labkit", *argv])
    try:
        return PASSED if arguments.action(arguments) else FAILED
    except KeyboardInterrupt:
        print("labkit: interrupted", file=sys.stderr)
        return INTERRUPTED
    except (ValueError, TypeError, OSError, BackendError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        return REFUSED


def _run(arguments: argparse.Namespace) -> bool:
    from labkit.batch.parameter_files import read_parameters
    from labkit.batch.request import Request
    from labkit.batch.runner import run_batch

    parameters = {name: value for file in arguments.file for name, value in read_parameters(file).items()}
    parameters |= dict(arguments.parameter)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a job queue's way to say Ctrl-C
    try:
        return run_batch(
            Request(arguments.notebooks, parameters, arguments.strict),
            arguments.output,
            resume=arguments.resume,
            timeout=arguments.timeout,
            workers=arguments.workers,
            scheduler=arguments.scheduler,
            command=arguments.command,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)


def _compare(arguments: argparse.Namespace) -> bool:
    from labkit.runs.compare import compare
    from labkit.runs.results import load

    old, new = load(arguments.old), load(arguments.new)
    comparison = compare(old, new, force=arguments.force)
    print(comparison.to_markdown(command=arguments.command))
    if arguments.fail_if_slower is None:
        return old.ok and new.ok
    return not comparison.slower_than(arguments.fail_if_slower)


def _report(arguments: argparse.Namespace) -> bool:
    from labkit.runs.results import load

    run, given = load(arguments.folder), arguments.folder.expanduser()
    source = given if given.is_dir() else given.parent
    print(run.report(arguments.output or source))
    return True


def _init(arguments: argparse.Namespace) -> bool:
    from labkit.batch.notebooks import builtin_notebooks, copy_notebooks

    copied = {path.stem for path in copy_notebooks(arguments.folder)}
    for name in builtin_notebooks():
        print(f"{'copied' if name in copied else 'kept  '} {arguments.folder / name}.ipynb")
    return True


def _doctor(arguments: argparse.Namespace) -> bool:
    from labkit.doctor import examine

    findings = examine()
    print("\n".join(map(str, findings)))
    return all(finding.ok or not finding.needed for finding in findings)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="labkit", description="A notebook-driven lab for GPU kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, action: Callable[[argparse.Namespace], bool], text: str
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        subparser.set_defaults(action=action)
        return subparser

    run = command("run", _run, "execute notebooks and write a report")
    # argparse would take the value in `-p fill -1e4` or `-p fill -inf` for an option.
    run._negative_number_matcher = re.compile(r"-(\d|\.\d|inf)")
    add = run.add_argument
    add(
        "notebooks",
        nargs="*",
        metavar="NOTEBOOK",
        help="a path, or a built-in notebook's name (default: tour sweep)",
    )
    add(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a notebook parameter; overrides -f",
    )
    add("-f", "--file", type=Path, action="append", default=[], help="parameters in YAML or JSON")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where to write the run (default: a new folder under reports/runs/)",
    )
    add("--resume", action="store_true", help="continue the run in -o, or the latest run")
    add("--strict", action="store_true", help="fail if no notebook checks or times anything")
    add(
        "--timeout",
        type=_seconds,
        default=300.0,
        metavar="SECONDS",
        help="time limit for each case (default: 300)",
    )
    cluster = run.add_mutually_exclusive_group()
    cluster.add_argument(
        "--workers", type=_count, metavar="N", help="start Dask, with one worker for each GPU"
    )
    cluster.add_argument("--scheduler", metavar="ADDRESS", help="join a Dask cluster")

    add = command("compare", _compare, "compare two saved runs, and print a Markdown table").add_argument
    add("old", type=Path, metavar="OLD_FOLDER")
    add("new", type=Path, metavar="NEW_FOLDER")
    add(
        "--fail-if-slower",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if a case is slower by more than this, or anything failed",
    )
    add("--force", action="store_true", help="compare runs from different devices or timing methods")

    add = command("report", _report, "write a saved run's index.html, summary.md and plots").add_argument
    add("folder", type=Path, metavar="FOLDER", help="the run's folder, or a results.csv alone")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where to write the report (default: the run's folder)",
    )

    command("init", _init, "copy the notebooks out for editing").add_argument(
        "folder", type=Path, metavar="FOLDER"
    )
    command("doctor", _doctor, "check this machine's set-up, and say how to fix what is missing")

    if argv[:1] == ["run"]:  # notebooks may come after options, which a subparser alone does not allow
        return run.parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _number(text: str, lowest: float, highest: float, expected: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not lowest <= number <= highest:
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
    return number


def _seconds(text: str) -> float:
    return _number(text.removesuffix("s"), 0.001, 1e6, "seconds, from 0.001 to 1000000")


def _percent(text: str) -> float:
    return _number(text.removesuffix("%"), 0, sys.float_info.max, "a percentage such as 5")


def _count(text: str) -> int:
    return int(_number(text if text.isdigit() else "", 1, 256, "a count from 1 to 256"))
