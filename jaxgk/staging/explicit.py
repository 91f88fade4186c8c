"""Where types say how values are sharded, runs of equations that each device can do alone become a `shard_map`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk import compat
from jaxgk.graph.inline import Inliner, is_identity
from jaxgk.graph.program import Program, free_variables, map_bodies, producers, splice
from jaxgk.ops import accumulations, axes
from jaxgk.ops.atoms import Atom, shape, variables

_ACROSS_DEVICES = {"add": lax.psum, "max": lax.pmax, "min": lax.pmin}
Placement = dict[Any, axes.Axis]  # for each mesh axis, or tuple of them, the equation's axis that it cuts


def _spec(atom: Atom) -> tuple:
    spec = tuple(atom.aval.sharding.spec.update(unreduced=frozenset(), reduced=frozenset()))
    return spec + (None,) * (len(shape(atom)) - len(spec))


class _Flattener(Inliner):
    def add(self, eqn: JaxprEqn, original: JaxprEqn) -> Sequence[Atom]:
        is_in_place = (
            eqn.primitive.name == "reshard" and eqn.invars[0].aval.sharding.spec == eqn.outvars[0].aval.sharding.spec
        )
        return eqn.invars if is_in_place or is_identity(eqn) else super().add(eqn, original)


def _where(atom: Atom, name: Any) -> int | None:
    return _spec(atom).index(name) if name in _spec(atom) else None


def _placement(eqn: JaxprEqn, mesh: Any) -> Placement | None:
    """None if a device would need what another holds, or if the equation is not one that we understand."""
    atoms = [*eqn.invars, *eqn.outvars]
    if accumulations.refusal(eqn) and not axes.of(eqn):
        return None
    if any(
        a.aval.sharding.spec.unreduced
        or a.aval.sharding.spec.reduced
        or not (a.aval.sharding.mesh.empty or a.aval.sharding.mesh == mesh)
        for a in atoms
    ):
        return None
    names = list(dict.fromkeys(name for atom in atoms for name in _spec(atom) if name is not None))
    if len(set(jax.tree.leaves(names))) < len(jax.tree.leaves(names)):
        return None

    def fits(axis: axes.Axis, name: Any) -> bool:
        is_known = axis.combine is None or axis.combine in _ACROSS_DEVICES
        operands = zip(eqn.invars, axis.operands, strict=True)
        is_cut_alike = all(
            _where(a, name) == d or (d is not None and name not in _spec(a) and not _spec(a)[d]) for a, d in operands
        )
        is_even = all(
            d is None or shape(a)[d] % _devices(mesh, name) == 0
            for a, d in zip(atoms, (*axis.operands, *axis.results), strict=True)
        )
        return is_known and is_cut_alike and is_even and axis.results == tuple(_where(var, name) for var in eqn.outvars)

    found = {name: next((axis for axis in axes.of(eqn) if fits(axis, name)), None) for name in names}
    return None if None in found.values() else found  # type: ignore[return-value]


def _devices(mesh: Any, name: Any) -> int:
    return math.prod(mesh.shape[part] for part in jax.tree.leaves(name))


def _on_one_device(eqn: JaxprEqn, placement: Placement, args: list[Any], mesh: Any) -> list[Any]:
    first = eqn.outvars[0]
    dims = tuple(n // _devices(mesh, name) for n, name in zip(shape(first), _spec(first), strict=True))
    for name, axis in placement.items():
        for position, (atom, d) in enumerate(zip(eqn.invars, axis.operands, strict=True)):
            if d is not None and _where(atom, name) is None:  # every device has all of it, and takes its part
                length = shape(atom)[d] // _devices(mesh, name)
                args[position] = lax.dynamic_slice_in_dim(args[position], lax.axis_index(name) * length, length, d)
    piece = eqn.replace(params=eqn.params | {key: None for key in ("sharding", "out_sharding") if key in eqn.params})
    for axis in placement.values():
        piece = piece.replace(params=axes.params_of_piece(piece, axis, [jnp.shape(arg) for arg in args], dims))
    along = eqn.params.get("dimension") if eqn.primitive.name == "iota" else None
    if along is not None and (name := _spec(first)[along]):
        return [axes.iota_from(lax.axis_index(name) * dims[along], first.aval.dtype, dims, along)]
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(piece.params))
    for name, axis in placement.items():
        results = _ACROSS_DEVICES[axis.combine](results, name) if axis.combine else results
    return results if eqn.primitive.multiple_results else [results]


def _shard_map(run: list[tuple[JaxprEqn, Placement]], outputs: list[Var], mesh: Any) -> list[JaxprEqn]:
    inputs = free_variables([eqn for eqn, _ in run])

    def body(*arrays: Any) -> list[Any]:
        values = dict(zip(inputs, arrays, strict=True))
        for eqn, placement in run:
            args = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
            with source_info_util.user_context(eqn.source_info.traceback):
                values.update(zip(eqn.outvars, _on_one_device(eqn, placement, args, mesh), strict=True))
        return [values[var] for var in outputs]

    in_specs, out_specs = ([jax.P(*_spec(var)) for var in side] for side in (inputs, outputs))
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(body, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False)
        types = [
            jax.ShapeDtypeStruct(shape(v), v.aval.dtype, sharding=jax.NamedSharding(mesh, s))
            for v, s in zip(inputs, in_specs, strict=True)
        ]
        return splice(Program.of(jax.make_jaxpr(mapped)(*types)), inputs, outputs, None)


def with_shard_maps(program: Program, _: JaxprEqn | None = None) -> Program:
    if not compat.has_only_arrays([*program.constants, *program.inputs], program.eqns):
        return program
    flat = _Flattener().flattened(program)
    meshes = {var.aval.sharding.mesh for var in producers(flat.eqns) if any(_spec(var))}
    if len(meshes) != 1 or not (mesh := meshes.pop()).are_all_axes_explicit:
        return program
    last = {var: number for number, eqn in enumerate(flat.eqns) for var in variables(eqn.invars)}
    last |= dict.fromkeys(variables(flat.outputs), len(flat.eqns))
    eqns, done = list[JaxprEqn](), 0
    for _key, group in itertools.groupby(
        ((eqn, _placement(eqn, mesh)) for eqn in flat.eqns), lambda pair: pair[1] is not None
    ):
        run: list[Any] = list(group)
        done += len(run)
        outputs = [var for eqn, _ in run for var in eqn.outvars if last.get(var, 0) >= done]
        is_sharded = any(placement for _, placement in run)
        eqns += _shard_map(run, outputs, mesh) if is_sharded else [eqn for eqn, _ in run]
    return map_bodies(flat.with_eqns(eqns), with_shard_maps)
