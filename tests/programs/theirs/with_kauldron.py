import flax.linen as nn
import optax
from kauldron import kd
from problem import FOLDER, INPUTS, ROWS, STEPS, TARGETS, WIDTH, print_weights


class Model(nn.Module):
    x: kd.kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return {"y": nn.Dense(WIDTH)(x)}


rows = [{"x": x, "y": y} for x, y in zip(INPUTS.reshape(-1, WIDTH), TARGETS.reshape(-1, WIDTH), strict=True)]
trainer = kd.train.Trainer(
    seed=0,
    workdir=FOLDER,
    train_ds=kd.data.py.DataSource(rows, shuffle=True, batch_size=ROWS, num_workers=0),
    model=Model(),
    num_train_steps=STEPS,
    train_losses={"squares": kd.losses.L2(preds="preds.y", targets="batch.y")},
    optimizer=optax.adam(0.01),
    checkpointer=kd.ckpts.Checkpointer(save_interval_steps=1),
)
state, _ = trainer.train()
print_weights(state.params)
