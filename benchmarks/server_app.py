"""The Flask application that server.py measures. It serves a small Keras model."""

import logging.handlers
import threading
import time

import flask
import numpy as np
import PIL.Image
import tensorflow as tf

LEAKED_BYTES = 1 << 18  # by each request
kept = []
pauses = [0.0]


def time_pauses():
    """Keep the most CPU time that the process has used between two turns of this thread."""
    previous = time.process_time()
    while True:
        time.sleep(0.001)
        now = time.process_time()
        pauses[0] = max(pauses[0], now - previous)
        previous = now


def leak_into(place):
    if place == "list":  # a survey's walk finds this
        kept.append(np.ones(LEAKED_BYTES, np.uint8))
    elif place == "library":  # this needs the search of the whole heap
        logging.getLogger("requests").warning("got %s", np.ones(LEAKED_BYTES, np.uint8))
    elif place == "native":  # and this needs the scan of native memory too
        kept.append(PIL.Image.new("L", (512, LEAKED_BYTES // 512), 1))


def create(leak):
    app = flask.Flask(__name__)
    layers = [tf.keras.layers.Dense(units, activation="relu") for units in (256, 256, 10)]
    model = tf.keras.Sequential([tf.keras.Input([64]), *layers])

    @app.get("/predict")
    def predict():
        if leak:
            leak_into(leak)
        return {"scores": model(np.ones([8, 64], np.float32)).numpy().tolist()}

    @app.get("/echo")
    def echo():
        return {"path": flask.request.path}

    @app.get("/longest_pause")
    def longest_pause():
        longest, pauses[0] = pauses[0], 0.0
        return str(longest)

    if leak:
        logging.getLogger("requests").addHandler(logging.handlers.BufferingHandler(1 << 30))
        logging.getLogger("requests").propagate = False
        threading.Thread(target=time_pauses, daemon=True).start()
    return app
