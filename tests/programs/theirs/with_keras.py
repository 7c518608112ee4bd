import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
from problem import FOLDER, INPUTS, STEPS, TARGETS, WIDTH, print_weights

if any(FOLDER.glob("[0-9]")):
    model = keras.saving.load_model(FOLDER)
else:
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([WIDTH]), keras.layers.Dense(WIDTH)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
model.fit(
    INPUTS.reshape(-1, WIDTH),
    TARGETS.reshape(-1, WIDTH),
    batch_size=INPUTS.size // WIDTH,
    shuffle=False,
    initial_epoch=int(model.optimizer.iterations),
    epochs=STEPS,
    callbacks=[keras.callbacks.OrbaxCheckpoint(str(FOLDER), max_to_keep=3)],
    verbose=0,
)
print_weights(model.get_weights())
