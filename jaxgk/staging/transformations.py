"""How JAX's transformations act on an `optimized` equation: on its jaxpr, and the result is wrapped again."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jaxgk.graph import compat
from jaxgk.graph.program import Program, evaluate, nbytes
from jaxgk.options import Options
from jaxgk.planning import cost, work
from jaxgk.staging.primitive import bind_traced, optimized_p, staged


def _merged(is_chosen: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with the chosen positions taken from `chosen` in turn."""
    remaining = iter(chosen)
    return [next(remaining) if flag else other for flag, other in zip(is_chosen, others, strict=True)]


def _noting_moves(results: list[Any], is_moved: list[bool]) -> list[Any]:
    """The identity, which records whose tangents are not symbolic zeros.

    Those must stay symbolic: times an infinite derivative further on, a real zero would be NaN.
    """

    def rule(values: tuple, moves: tuple) -> tuple:
        is_moved[:] = [not isinstance(move, jax.custom_derivatives.SymbolicZero) for move in moves]
        return values, moves

    identity = jax.custom_jvp(lambda *values: values)
    identity.defjvp(rule, symbolic_zeros=True)
    return list(identity(*results))


def _has_scan(jaxpr: Any) -> bool:
    return any(e.primitive.name == "scan" or any(map(_has_scan, jaxprs_in_params(e.params))) for e in jaxpr.eqns)


def _is_better_recomputed(jaxpr: Any, residuals: list[Any], may_be_forward: bool, options: Options) -> bool:
    """Whether the linear part should start again from the arguments, so that it can fuse and tile with the rest."""
    if jaxpr.effects or not all(isinstance(n, int) for x in residuals for n in x.shape):
        return False
    program, total = Program.of(jaxpr), sum(x.size * x.dtype.itemsize for x in residuals)
    extra = total - sum(map(nbytes, program.inputs))
    is_large = extra > max(total / 2, 8 * cost.CACHE_BYTES)
    if is_large and may_be_forward and _has_scan(jaxpr):  # forward mode needs no history of a scan at all
        return True
    if options.memory_limit is not None:
        return extra > options.memory_limit / 2
    is_on_cpu = (options.target or jax.default_backend()) == "cpu"
    keeping = cost.keeping(extra) / (1 if extra >= cost.FRESH_BYTES else 4)
    return is_on_cpu and is_large and work.of_jaxpr(jaxpr) < keeping


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, **params: Any) -> tuple[list, list]:
    """Two equations, one for the values and one linear in the tangents, which reverse mode can take apart."""
    is_active = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    is_moved: list[bool] = []

    active, moves = (tuple(itertools.compress(values, is_active)) for values in (primals, tangents))

    def function(*active: Any) -> list[Any]:
        return _noting_moves(evaluate(jaxpr, *_merged(is_active, active, primals)), is_moved)

    traced, structure = jax.make_jaxpr(lambda: jax.linearize(function, *active), return_shape=True)()
    may_be_forward = not any(isinstance(move, pe.JaxprTracer) for move in moves)
    if _is_better_recomputed(jaxpr, jax.tree.leaves(structure[1]), may_be_forward, params["options"]):
        results = optimized_p.bind(*primals, jaxpr=jaxpr, **params)
        moved = staged(lambda: list(itertools.compress(jax.jvp(function, active, moves)[1], is_moved)), **params)
    else:
        results, linear = jax.tree.unflatten(jax.tree.structure(structure), bind_traced(traced, **params))
        moved = staged(lambda: list(itertools.compress(linear(*moves), is_moved)), **params)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, _merged(is_moved, moved, zeros) if is_moved else zeros


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any, **params: Any) -> list[Any]:
    is_linear = [ad.is_undefined_primal(arg) for arg in args]
    is_given = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]

    def function(*linear: Any) -> list[Any]:
        return list(itertools.compress(evaluate(jaxpr, *_merged(is_linear, linear, args)), is_given))

    def transposed() -> Any:
        avals = (arg.aval for arg in itertools.compress(args, is_linear))
        return jax.linear_transpose(function, *avals)(list(itertools.compress(cotangents, is_given)))

    results = staged(transposed, **params)
    return _merged(is_linear, results, [None] * len(args))


def _batch(axis: Any, args: Sequence[Any], dimensions: Sequence[int | None], *, jaxpr: Any, **params: Any) -> tuple:
    batched, result_dimensions = compat.batch_jaxpr(jaxpr, axis, tuple(dimensions))
    return staged(lambda: evaluate(batched, *args), **params), result_dimensions


def _without_dead_code(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot prune the unused results of a kernel."""
    eqn = rest[-1]  # newer versions also pass which refs are live, and these equations take none
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    jaxpr, needed = pe.dce_jaxpr(eqn.params["jaxpr"].jaxpr, used)
    invars, outvars = list(itertools.compress(eqn.invars, needed)), list(itertools.compress(eqn.outvars, used))
    params = eqn.params | {"jaxpr": Program.of(jaxpr).to_jaxpr()}
    return needed, eqn.replace(invars=invars, outvars=outvars, params=params)


def _under_a_policy(*args: Any) -> tuple:
    """Lets `jax.checkpoint` choose what to save from inside, as it does for a plain call."""
    *rest, eqn = args
    call = primitives.closed_call_p
    rule: Any = pe.partial_eval_jaxpr_custom_rules[call]
    known, staged_part, *others = rule(*rest, eqn.replace(primitive=call, params={"call_jaxpr": eqn.params["jaxpr"]}))

    def wrapped(part: JaxprEqn) -> JaxprEqn:
        return part.replace(primitive=optimized_p, params=eqn.params | {"jaxpr": part.params["call_jaxpr"]})

    return wrapped(known), wrapped(staged_part), *others


pe.partial_eval_jaxpr_custom_rules[optimized_p] = _under_a_policy
ad.primitive_jvps[optimized_p] = _jvp
ad.primitive_transposes[optimized_p] = _transpose
batching.fancy_primitive_batchers[optimized_p] = _batch
pe.dce_rules[optimized_p] = _without_dead_code
