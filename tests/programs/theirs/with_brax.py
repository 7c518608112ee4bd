import jax
from brax.training.acme import running_statistics, specs
from brax.training.agents.ppo import checkpoint, networks
from problem import FOLDER, INPUTS, STEPS, TARGETS, WIDTH, print_weights

policy = networks.make_ppo_networks(WIDTH, WIDTH // 2).policy_network
config = checkpoint.network_config(WIDTH, WIDTH // 2, False, networks.make_ppo_networks)


@jax.jit
def train_step(params, x, y):
    gradients = jax.grad(lambda params: ((policy.apply(None, params, x) - y) ** 2).mean())(params)
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients)


normalizer = running_statistics.init_state(specs.Array((WIDTH,), INPUTS.dtype))
start, params = 0, policy.init(jax.random.key(0))
if newest := max(FOLDER.glob("[0-9]" * 12), default=None):
    start, (normalizer, params) = int(newest.name) + 1, checkpoint.load(newest)
for step in range(start, STEPS):
    params = train_step(params, INPUTS[step], TARGETS[step])
    checkpoint.save(FOLDER, step, (normalizer, params), config)
print_weights(params)
