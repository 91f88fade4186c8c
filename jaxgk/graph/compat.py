"""Every difference between the JAX versions that jaxgk supports, and every use of JAX's private modules."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import jax
from jax._src import callback, checkify, source_info_util
from jax._src import core as private_core
from jax._src.interpreters import batching
from jax._src.state import discharge
from jax.core import ShapedArray
from jax.extend import core

# A jaxpr with the values of its constants. From 0.11 this is `Jaxpr` itself.
Closed = Any
INTERPRETER_EFFECTS = frozenset({callback._OrderedIOEffect, callback._IOEffect})  # of Pallas's TPU interpreter
BARRIERS_HOLD = jax.__version_info__ >= (0, 11, 2)  # before, XLA on CPU merged equations through them
CALLS = frozenset({"jit", "call", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"})


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (core.Jaxpr, core.ClosedJaxpr))


def closed(jaxpr: Any) -> Closed:
    """A sub-jaxpr from an equation's parameters. On 0.10 some are open, and have no constants."""
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def in_form_of(original: Any, jaxpr: Closed) -> Any:
    """`jaxpr`, open or closed as the parameter that it replaces is."""
    return jaxpr if isinstance(original, core.ClosedJaxpr) else jaxpr.jaxpr


def make_jaxpr(constants: dict, inputs: Sequence, outputs: Sequence, eqns: Sequence[core.JaxprEqn]) -> Closed:
    effects = frozenset().union(*[eqn.effects for eqn in eqns if eqn.effects])
    names = core.DebugInfo("jaxgk", "program", None, None)
    return core.ClosedJaxpr(core.Jaxpr(list(constants), inputs, outputs, eqns, effects, names), [*constants.values()])


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries among a scan's operands."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def with_scan_body(scan: core.JaxprEqn, body: Closed, constants: int, carries: int) -> core.JaxprEqn:
    """A scan whose operands and results already suit another body."""
    if "num_consts" in scan.params:
        return scan.replace(params=scan.params | {"jaxpr": body, "num_consts": constants, "num_carry": carries})
    trees = importlib.import_module("jax._src.flattree")
    operands, results = (
        (constants, carries, len(scan.invars) - constants - carries),
        (carries, len(scan.outvars) - carries),
    )
    ft_in, ft_out = (trees.pack(tuple(map(trees.nones, counts))) for counts in (operands, results))
    return scan.replace(params=scan.params | {"jaxpr": body, "ft_in": ft_in, "ft_out": ft_out})


def batch_jaxpr(jaxpr: Closed, axis: Any, dimensions: tuple[int | None, ...]) -> tuple[Closed, Sequence[int | None]]:
    """A jaxpr under vmap, and which dimension of each result is the batch, if any is."""
    return batching.batch_jaxpr2(jaxpr, axis, dimensions)


def has_only_arrays(inputs: Sequence[core.Var], eqns: Sequence[core.JaxprEqn]) -> bool:
    """False if there are refs, tokens or symbolic shapes, which passes do not handle."""
    avals = {var.aval for var in inputs} | {var.aval for eqn in eqns for var in eqn.outvars}
    return all(isinstance(aval, ShapedArray) and all(isinstance(n, Integral) for n in aval.shape) for aval in avals)


def names_an_axis(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a collective."""
    return (
        "axis_name" in eqn.params
        or "axis_index_groups" in eqn.params
        or any(not isinstance(a, Integral) for a in eqn.params.get("axes", ()))
    )


def is_tracing() -> bool:
    return not private_core.trace_state_clean()


def is_jax_own(call: core.JaxprEqn) -> bool:
    """Whether a call is to one of JAX's own functions."""
    files = (closed(value).jaxpr.debug_info.func_filename for value in call.params.values() if is_jaxpr(value))
    return any(file and not source_info_util.is_user_filename(file) for file in files)


def source_line(eqn: core.JaxprEqn) -> str | None:
    """`file:line` of the user's code that made an equation."""
    frame = source_info_util.user_frame(eqn.source_info.traceback)
    return frame and f"{frame.file_name}:{frame.start_line}"


def mosaic_ref_type(plgpu: Any, write: bool) -> Any:
    """How `inline_mgpu` is told of a reference. Newer versions ask whether it is written."""
    return plgpu.RefType(write=write) if "write" in inspect.signature(plgpu.RefType).parameters else plgpu.RefType()


def without_refs(function: Callable[..., list], *args: Any) -> list:
    """Calls a function that makes refs of its own. JAX would remove them before lowering, which for us is past."""
    pure = discharge.discharge_state(jax.make_jaxpr(function)(*args))
    return jax.core.eval_jaxpr(pure.jaxpr, pure.consts, *args)


def random_bits(keys: Any, **params: Any) -> Any:
    """What JAX lowers it to, as with the next two."""
    prng = importlib.import_module("jax._src.random.prng")
    params.pop("out_sharding", None)
    return prng.random_bits_impl_base(keys.dtype._impl, jax.random.key_data(keys), keys.ndim, **params)


def threefry(*words: Any) -> Any:
    return importlib.import_module("jax._src.random.threefry2x32")._threefry2x32_lowering(
        *words, use_rolled_loops=False
    )


def erf_inv(x: Any) -> Any:
    return importlib.import_module("jax._src.pallas.utils").erf_inv_lowering_helper(x)


def sparse_expansion(name: str) -> Callable[..., Any] | None:
    """JAX's own version of a sparse product in gathers and segment sums, which it otherwise keeps for lowering."""
    if name not in ("bcoo_dot_general", "bcoo_dot_general_sampled", "bcsr_dot_general"):
        return None
    return getattr(importlib.import_module(f"jax.experimental.sparse.{name[:4]}"), f"_{name}_impl")


def let_checkify_see_through(primitive: core.Primitive, body: Callable[..., Closed]) -> None:
    """Makes checkify instrument the jaxpr that `body` finds in the parameters, in the primitive's place."""

    def rule(*args: Any, **params: Any) -> Any:
        first = 0 if isinstance(args[0], checkify.Error) else 1  # newer versions put a context before it
        error, enabled, *operands = args[first:]
        return checkify.checkify_jaxpr(*args[:first], body(**params), enabled, error, *operands)

    checkify.error_checks[primitive] = rule
