import flax.linen as nn
import jax
import optax
from flax.training import checkpoints, train_state
from problem import FOLDER, INPUTS, STEPS, TARGETS, WIDTH, print_weights


@jax.jit
def train_step(state, x, y):
    gradients = jax.grad(lambda params: ((state.apply_fn(params, x) - y) ** 2).mean())(state.params)
    return state.apply_gradients(grads=gradients)


model = nn.Dense(WIDTH)
params = model.init(jax.random.key(0), INPUTS[0])
state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.01))
state = checkpoints.restore_checkpoint(FOLDER, state)
for step in range(int(state.step), STEPS):
    state = train_step(state, INPUTS[step], TARGETS[step])
    checkpoints.save_checkpoint(FOLDER, state, step, keep=3)
print_weights(state.params)
