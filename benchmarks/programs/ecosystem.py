"""Twenty programs on libraries that `science.py` does not have, at the sizes of their tutorials.

They need `../requirements.txt`. Chaotic ones are checked on a short run.
"""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs.draw import cases


def _rosenbrock(x, *_):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def _regression(d, rows, columns):
    x = d.normal(rows, columns)
    return x, x @ (d.normal(columns) * (d.uniform(columns) < 0.3)) + d.normal(rows)


def optimistix_curve_fits(d):
    import optimistix as optx

    t = jnp.linspace(0, 4, 40)

    def fit(y):
        solver = optx.LevenbergMarquardt(1e-4, 1e-4)
        found = optx.least_squares(
            lambda p, y: p[0] * jnp.exp(-p[1] * t) + p[2] - y, solver, jnp.ones(3), y, throw=False
        )
        return ((found.value[0] * jnp.exp(-found.value[1] * t) + found.value[2] - y) ** 2).mean()

    return jax.vmap(fit), (2 * jnp.exp(-0.7 * t) + 0.5 + 0.05 * d.normal(d.n(500), 40),)


def optimistix_newton_roots(d):
    import optimistix as optx

    def root(c):
        return optx.root_find(
            lambda x, c: x + 0.3 * jnp.tanh(jnp.roll(x, 1)) + x**3 - c, optx.Newton(1e-5, 1e-5), c, c, throw=False
        ).value

    return jax.vmap(root), (d.normal(d.n(5000), 4),)


def optimistix_bfgs(d):
    import optimistix as optx

    def loss(w, data):
        return jax.nn.softplus(-jnp.sign(data[1]) * (data[0] @ w)).mean() + 0.01 * (w * w).sum()

    def fn(*data):
        return loss(optx.minimise(loss, optx.BFGS(1e-5, 1e-5), jnp.zeros(20), data, throw=False).value, data)

    return fn, _regression(d, d.n(2000), 20)


def jaxopt_lasso(d):
    import jaxopt

    def fn(x, y):
        solver = jaxopt.ProximalGradient(
            lambda w: ((x @ w - y) ** 2).mean() / 2, jaxopt.prox.prox_lasso, stepsize=0.2, maxiter=300, tol=0
        )
        return solver.run(jnp.zeros(100), 0.1).params

    return fn, _regression(d, d.n(500), 100)


def optax_adam_rosenbrock(d):
    import optax

    optimiser, steps = optax.adam(1e-3), d.n(5000)

    def step(carry, _):
        updates, state = optimiser.update(jax.grad(_rosenbrock)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), _rosenbrock(carry[0])

    return lambda x: jax.lax.scan(step, (x, optimiser.init(x)), length=steps)[1], (d.normal(30),)


def ott_sinkhorn(d):
    from ott.geometry import pointcloud
    from ott.solvers import linear

    def fn(x, y):
        return linear.solve(
            pointcloud.PointCloud(x, y, epsilon=0.05), min_iterations=100, max_iterations=100
        ).reg_ot_cost

    return fn, (d.uniform(d.n(300), 3), d.uniform(250, 3))


def ott_soft_sort(d):
    from ott.tools import soft_sort

    return jax.vmap(lambda x: soft_sort.sort(x, min_iterations=50, max_iterations=50)), (d.normal(d.n(200), 16),)


def evosax_open_es(d):
    from evosax.algorithms import Open_ES

    strategy, generations = Open_ES(population_size=64, solution=jnp.zeros(20)), d.n(200)

    def step(state, key):
        population, state = strategy.ask(key, state, strategy.default_params)
        state, _ = strategy.tell(key, population, jax.vmap(_rosenbrock)(population), state, strategy.default_params)
        return state, None

    def fn(key, mean):
        state = strategy.init(key, mean, strategy.default_params)
        return jax.lax.scan(step, state, jax.random.split(key, generations))[0].mean

    fn.check_scale = 0.01
    return fn, (jax.random.key(0), d.normal(20))


def interpax_bicubic(d):
    import interpax

    grid = jnp.linspace(0, 1, 64)
    return lambda x, y, f: interpax.interp2d(x, y, grid, grid, f), (
        d.uniform(d.n(100_000)),
        d.uniform(d.n(100_000)),
        d.normal(64, 64),
    )


def quadax_integrals(d):
    import quadax

    def integral(a):
        return quadax.quadgk(lambda x: jnp.exp(-a * x) * jnp.cos(5 * x) ** 2, [0.0, 4.0], epsabs=1e-4, epsrel=1e-4)[0]

    return jax.vmap(integral), (0.2 + d.uniform(d.n(1000)),)


def pix_augment(d):
    import dm_pix as pix

    def augment(image, angle):
        return pix.gaussian_blur(pix.adjust_hue(pix.rotate(image, angle), 0.1), 1.0, 5)

    return jax.vmap(augment), (d.uniform(d.n(16), 96, 96, 3), d.uniform(d.n(16)))


def mctx_search(d):
    import mctx

    def output(table, state):
        return table[state], jnp.tanh(table[state].sum(-1))

    def expand(table, _, action, state):
        state = (state * 4 + action + 1) % len(table)
        logits, value = output(table, state)
        return mctx.RecurrentFnOutput(
            reward=table[state, 0], discount=value * 0 + 0.9, prior_logits=logits, value=value
        ), state

    def fn(table, state):
        logits, value = output(table, state)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
        return mctx.muzero_policy(table, jax.random.key(0), root, expand, 32, dirichlet_fraction=0.0).action_weights

    return fn, (d.normal(1000, 4), d.index(1000, d.n(64)))


def rlax_vtrace(d):
    import rlax

    def fn(values, rewards, ratios):
        return rlax.vtrace_td_error_and_advantage(values[:-1], values[1:], rewards, jnp.full(200, 0.99), ratios)

    return jax.vmap(fn), (d.normal(d.n(1024), 201), d.normal(d.n(1024), 200), 2 * d.uniform(d.n(1024), 200))


def distrax_hidden_states(d):
    import distrax

    def fn(moves, means, readings):
        model = distrax.HMM(distrax.Categorical(jnp.zeros(8)), distrax.Categorical(moves), distrax.Normal(means, 1.0))
        return model.forward_backward(readings)[2:]

    return fn, (d.normal(8, 8), d.normal(8), d.normal(d.n(10_000)))


def exponax_burgers(d):
    import exponax

    rollout = exponax.rollout(exponax.stepper.Burgers(1, 6.0, 128, 0.01), d.n(500))
    return rollout, (jnp.sin(jnp.arange(128) * (2 * np.pi / 128))[None],)


def pgx_connect_four(d):
    import pgx

    game = pgx.make("connect_four")

    def move(state, key):
        return game.step(state, jax.random.categorical(key, jnp.log(state.legal_action_mask))), None

    def play(key):
        return jax.lax.scan(move, game.init(key), jax.random.split(key, 20))[0].observation.sum()

    return jax.vmap(play), (jax.random.split(jax.random.key(0), d.n(1024)),)


def flowjax_splines(d):
    from flowjax import bijections, distributions, flows

    flow = flows.masked_autoregressive_flow(
        jax.random.key(0),
        base_dist=distributions.Normal(jnp.zeros(4)),
        transformer=bijections.RationalQuadraticSpline(knots=8, interval=4),
    )
    return flow.log_prob, (d.normal(d.n(2000), 4),)


def e3nn_tensor_product(d):
    import e3nn_jax as e3nn

    def fn(vectors, features):
        harmonics = e3nn.spherical_harmonics("1o + 2e + 3o", vectors, True)
        return (e3nn.tensor_product(e3nn.IrrepsArray("4x0e + 4x1o", features), harmonics).array ** 2).sum(-1)

    return fn, (d.normal(d.n(20_000), 3), d.normal(d.n(20_000), 16))


def cosmo_distances(d):
    import jax_cosmo as jc

    def distances(matter):
        return jc.background.angular_diameter_distance(jc.Planck15(Omega_c=matter), jnp.linspace(0.3, 0.99, 50))

    return jax.vmap(jax.jacfwd(distances)), (0.2 + 0.1 * d.uniform(d.n(200)),)


def jaxkd_neighbours(d):
    import jaxkd

    def fn(points, queries):
        return jaxkd.query_neighbors(jaxkd.build_tree(points), queries, k=4)[1]

    return fn, (d.uniform(4000, 3), d.uniform(d.n(4000), 3))


CASES = cases(
    *(optimistix_curve_fits, optimistix_newton_roots, optimistix_bfgs, jaxopt_lasso, optax_adam_rosenbrock),
    *(ott_sinkhorn, ott_soft_sort, evosax_open_es, interpax_bicubic, quadax_integrals, pix_augment, mctx_search),
    *(rlax_vtrace, distrax_hidden_states, exponax_burgers, pgx_connect_four, flowjax_splines, e3nn_tensor_product),
    *(cosmo_distances, jaxkd_neighbours),
)
