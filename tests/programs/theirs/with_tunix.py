import sys

import optax
import orbax.checkpoint as ocp
from flax import nnx
from problem import FOLDER, INPUTS, STEPS, TARGETS, WIDTH, print_weights
from tunix.sft import peft_trainer

rngs = nnx.Rngs(0)
model = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
if "lora" in sys.argv[2:]:
    model = nnx.LoRA(WIDTH, 8, WIDTH, base_module=model, rngs=rngs)
config = peft_trainer.TrainingConfig(
    eval_every_n_steps=STEPS,
    max_steps=STEPS,
    checkpoint_root_directory=str(FOLDER),
    checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=1),
)
trainer = peft_trainer.PeftTrainer(model, optax.adam(0.01), config)
trainer.with_loss_fn(lambda model, x, y: ((model(x) - y) ** 2).mean())
trainer.train([{"x": x, "y": y} for x, y in zip(INPUTS, TARGETS, strict=True)])
print_weights(nnx.state(model))
