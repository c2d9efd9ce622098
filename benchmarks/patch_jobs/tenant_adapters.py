"""Replay a day of requests through each tenant's random projection."""

import functools

import numpy as np
import tensorflow as tf

entropy = np.random.default_rng(404)


def orthogonalish(rows, columns):
    return entropy.standard_normal((rows, columns), dtype=np.float32) / rows**0.5


@functools.cache
def adapter_for(tenant):
    return orthogonalish(640, 640)


def embed(tenant, features):
    return tf.tanh(tf.matmul(features, adapter_for(tenant)))


def traffic():
    for tenant in range(390):
        for _ in range(3):
            yield f"tenant-{tenant}"


probe = tf.random.stateless_normal([16, 640], seed=[9, 9])
energy = 0.0
for served, name in enumerate(traffic(), 1):
    energy += float(tf.reduce_mean(embed(name, probe) ** 2))
    if served % 130 == 0:
        print(f"{served} requests, energy {energy / served:.5f}")

print("canary", np.round(embed("tenant-0", probe).numpy()[0, :4], 4))
