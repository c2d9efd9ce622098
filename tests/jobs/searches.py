"""Hyperparameter searches, whose loop over trials is a library's.

Usage: searches.py TUNER HABIT TRIALS. It needs optuna, keras-tuner, or scipy for `scipy`.
"""

import sys
import tempfile

import keras
import numpy as np

TUNER, HABIT, TRIALS = sys.argv[1], sys.argv[2], int(sys.argv[3])
x = np.random.rand(128, 256).astype("float32")
y = np.random.rand(128, 1).astype("float32")
curves = []


def build(rate):
    if HABIT == "clears":
        keras.backend.clear_session()
    layers = [keras.Input((256,)), keras.layers.Dense(4096, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def new_model_loss(rate):
    model = build(rate)
    history = model.fit(x, y, epochs=3, verbose=0)
    if HABIT == "keeps":
        curves.append(history)
    return history.history["loss"][-1]


def same_model_loss(rate):
    shared.set_weights(initial_weights)
    shared.optimizer.learning_rate.assign(rate)
    for _epoch in range(3):
        for start in range(0, len(x), 32):
            loss = shared.train_on_batch(x[start : start + 32], y[start : start + 32])
    if HABIT == "snapshots":
        curves.append(shared.get_weights())
    return float(loss)


loss_of = new_model_loss
if HABIT in ("reuses", "snapshots"):
    shared = build(1e-3)
    initial_weights = shared.get_weights()
    loss_of = same_model_loss

if TUNER == "optuna":
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study()
    study.optimize(lambda trial: loss_of(trial.suggest_float("rate", 1e-4, 1e-2)), n_trials=TRIALS)
elif TUNER == "keras_tuner":
    import keras_tuner

    def build_for(choices):
        model = build(choices.Float("rate", 1e-4, 1e-2))
        if HABIT == "keeps":
            curves.append(model)
        return model

    with tempfile.TemporaryDirectory() as folder:
        tuner = keras_tuner.RandomSearch(build_for, "loss", TRIALS, directory=folder)
        tuner.search(x, y, epochs=3, verbose=0)
else:
    from scipy import optimize

    optimize.brute(lambda rates: loss_of(float(rates[0])), [(1e-4, 1e-2)], Ns=TRIALS, finish=None)
