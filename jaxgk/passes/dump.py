"""The text dump: the program after each pass, and the equations in each cluster."""

import itertools
import pathlib
import re

from jaxgk import compat
from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, as_text, nested


def _new_folder(root: str, name: str) -> pathlib.Path:
    """A folder for one compilation. Earlier dumps are never overwritten."""
    stem = re.sub(r"\W+", "_", name).strip("_")[:64] or "program"
    pathlib.Path(root).mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        folder = pathlib.Path(root, f"{stem}.{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def write(root: str, name: str, programs: dict[str, Program]) -> None:
    folder, lines = _new_folder(root, name), []
    for number, (step, program) in enumerate(programs.items()):
        (folder / f"{number}_{step}.txt").write_text(as_text(program.to_jaxpr()) + "\n", "utf-8")
    for cluster in (eqn for body in nested(programs["cluster"]) for eqn in body.eqns if is_kernel(eqn)):
        lines.append(cluster.params["name"])
        for eqn in Kernel.of(cluster).eqns:
            types = ", ".join(var.aval.str_short() for var in eqn.outvars)
            lines.append(f"  {eqn.primitive.name} -> {types}  {compat.source_line(eqn) or ''}".rstrip())
    (folder / "clusters.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
