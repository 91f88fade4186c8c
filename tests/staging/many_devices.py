"""A data-parallel training step. `test_shards.py` runs this in processes that have the devices."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgk
from tests.staging import automatic


def measured(ours, theirs, args):
    ours, theirs = (function.lower(*args).compile() for function in (ours, theirs))
    pairs = list(zip(jax.tree.leaves(ours(*args)), jax.tree.leaves(theirs(*args)), strict=True))
    assert all(a.sharding.is_equivalent_to(b.sharding, a.ndim) for a, b in pairs)
    return {
        "error": max(
            float(abs(np.asarray(a.addressable_data(0)) - np.asarray(b.addressable_data(0))).max()) for a, b in pairs
        ),
        "bytes": [compiled.memory_analysis().temp_size_in_bytes for compiled in (ours, theirs)],
        "kernels": ours.as_text().count('custom_call_target="jaxgk_'),
        "gathers": ours.as_text().count(" all-gather("),
    }


def explicitly(weights, x, labels):
    """The same kind of step with no shard_map: the types say what is sharded."""

    def loss(weights, x, labels):
        logits = jnp.tanh(x @ weights[0]) @ weights[1]
        return (jax.nn.logsumexp(logits, 1) - (logits * jax.nn.one_hot(labels, 8000)).sum(1)).mean()

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Explicit,))
    args = jax.tree.map(lambda a: jax.device_put(a, jax.NamedSharding(mesh, a.sharding.spec)), (weights, x, labels))
    with jax.set_mesh(mesh):
        step = jax.value_and_grad(loss, (0, 1))
        return measured(jaxgk.optimize(step), jax.jit(step), args)


def under_limits(function, args):
    """The least limit that a function accepts, and what it takes under that."""
    try:
        jaxgk.optimize(function, memory_limit=1).lower(*args)
    except jaxgk.MemoryLimitError as error:
        limited = jaxgk.optimize(function, memory_limit=error.least_bytes).lower(*args).compile()
        return error.least_bytes, limited.memory_analysis().temp_size_in_bytes


def main(address=None, process=None):
    if address:
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    mesh, rng = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,)), np.random.default_rng(0)

    def loss(weights, x, labels):
        hidden = lax.scan(lambda h, _: (jnp.tanh(h @ weights[0]) + lax.pmean(h.mean(), "data"), None), x, length=2)[0]
        logits = hidden @ weights[1]
        return lax.pmean(
            (jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]).mean(), "data"
        )

    def step(weights, x, labels):
        value, gradient = jax.value_and_grad(loss)(weights, x, labels)
        return jax.tree.map(lambda w, g: w - 10 * g, weights, gradient), value

    def sharded(function):
        return jax.shard_map(function, mesh=mesh, in_specs=(jax.P(), jax.P("data"), jax.P("data")), out_specs=jax.P())

    def placed(array, *axes):
        return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, jax.P(*axes)), array.__getitem__)

    each_shard = jax.shard_map(
        lambda x: jnp.tanh(x @ x.T).sum(1), mesh=mesh, out_specs=jax.P("data"), in_specs=jax.P("data")
    )
    weights = [placed(rng.standard_normal(shape, np.float32) / 6) for shape in ((32, 32), (32, 8000))]
    args = (
        weights,
        placed(rng.standard_normal((8192, 32), np.float32), "data"),
        placed(rng.integers(0, 8000, 8192, np.int32), "data"),
    )
    ours = jax.jit(sharded(jaxgk.optimize(step))) if address else jaxgk.optimize(sharded(step))
    report = {"manual": measured(ours, jax.jit(sharded(step)), args)}
    if address:
        report["automatic"] = automatic.report("data", "plain")
    else:
        report["explicit"] = explicitly(*args)
        report["shard"] = len(jaxgk.explain(sharded(step))(*args).kernels)
        report["explained"] = str(jaxgk.explain(lambda x: (x * x).sum(0))(args[1]))
        report["limits"] = [under_limits(f, args[1:2]) for f in (lambda x: jnp.sort(x * x, 0).sum(1), each_shard)]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
