"""Distil a fixed linear teacher into a student, one shard of examples at a time."""

import dataclasses

import numpy as np
import tensorflow as tf


@dataclasses.dataclass
class Recipe:
    shards: int = 130
    temperature: float = 4.0
    cooldown_shards: int = 8
    rate: float = 0.5


recipe = Recipe()
random = np.random.default_rng(14)
teacher = random.standard_normal((384, 400), dtype=np.float32) / 8
examples = tf.Variable(random.standard_normal((recipe.shards, 16, 384), dtype=np.float32))
student = tf.Variable(tf.zeros([384, 400]))


@tf.function
def distil(shard):
    inputs = tf.gather(examples, shard)
    soft_targets = tf.nn.softmax(tf.matmul(inputs, teacher) / recipe.temperature)
    logits = inputs @ student / recipe.temperature
    student.assign_sub(recipe.rate * tf.matmul(inputs, tf.nn.softmax(logits) - soft_targets, True))
    return -tf.reduce_sum(soft_targets * tf.nn.log_softmax(logits)) / 16


def start_cooldown(settings):
    settings.temperature = 1.0
    settings.rate /= 10


for shard in range(recipe.shards):
    if recipe.shards - shard == recipe.cooldown_shards:
        start_cooldown(recipe)
    cross_entropy = distil(shard)
    if shard % 10 == 9:
        print(f"shard {shard}: {cross_entropy:.4f}")
