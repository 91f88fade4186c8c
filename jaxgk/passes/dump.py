"""The text dump: the program after each pass, the equations in each cluster, and each kernel's plan and code."""

import itertools
import pathlib
import re
from collections.abc import Callable

from jaxgk import compat
from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, as_text, nested
from jaxgk.loops import print as printing
from jaxgk.loops import serial


def _stem(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")[:64] or "program"


def _new_folder(root: str, name: str) -> pathlib.Path:
    """A folder for one compilation. Earlier dumps are never overwritten."""
    pathlib.Path(root).mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        folder = pathlib.Path(root, f"{_stem(name)}.{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def _kernels(folder: pathlib.Path, program: Program, listings: Callable[[Kernel], dict[str, str]]) -> None:
    eqns = [eqn for body in nested(program) for eqn in body.eqns if is_kernel(eqn)]
    for number, (eqn, kernel) in enumerate(zip(eqns, map(Kernel.of, eqns), strict=True)):
        if not kernel.plan:
            continue
        texts = {"plan.txt": printing.as_text(kernel.plan), "plan.json": serial.dumps(kernel.plan), **listings(kernel)}
        for ending, text in texts.items():
            (folder / "kernels").mkdir(exist_ok=True)
            (folder / "kernels" / f"{number}_{_stem(eqn.params['name'])}.{ending}").write_text(text, "utf-8")


def write(root: str, name: str, programs: dict[str, Program], listings: Callable[[Kernel], dict[str, str]]) -> None:
    """`listings` gives what a back end makes of a kernel, by the ending of each file's name."""
    folder, lines = _new_folder(root, name), []
    for number, (step, program) in enumerate(programs.items()):
        (folder / f"{number}_{step}.txt").write_text(as_text(program.to_jaxpr()) + "\n", "utf-8")
    for cluster in (eqn for body in nested(programs["cluster"]) for eqn in body.eqns if is_kernel(eqn)):
        lines.append(cluster.params["name"])
        for eqn in Kernel.of(cluster).eqns:
            types = ", ".join(var.aval.str_short() for var in eqn.outvars)
            lines.append(f"  {eqn.primitive.name} -> {types}  {compat.source_line(eqn) or ''}".rstrip())
    (folder / "clusters.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    _kernels(folder, [*programs.values()][-1], listings)
