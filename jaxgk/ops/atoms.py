"""The operands and results of equations."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.extend.core import Literal, Var

from jaxgk.compat import physical_aval

Atom = Any  # a Var or a Literal


def shape(atom: Atom) -> tuple[int, ...]:
    return atom.aval.shape


def size(atom: Atom) -> int:
    return math.prod(atom.aval.shape)


def nbytes(atom: Atom) -> int:
    stored = atom.aval if isinstance(atom.aval.dtype, np.dtype) else physical_aval(atom.aval)
    return math.prod(stored.shape) * stored.dtype.itemsize


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if type(atom) is not Literal]
