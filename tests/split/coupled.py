"""Layers, losses and steps in which rows interact."""

import keras
import tensorflow as tf

layers, ops = keras.layers, keras.ops


def dice_and_cross_entropy(y, logits):
    y, p = tf.cast(y > 0, tf.float32), tf.sigmoid(logits)
    dice = 1 - 2 * tf.reduce_sum(y * p) / tf.reduce_sum(y + p)
    return keras.losses.binary_crossentropy(y, p) + dice


def cox(y, risk):
    at_risk = tf.cast(y[None, :, 0] >= y[:, None, 0], tf.float32)
    return tf.math.log(tf.reduce_sum(at_risk * tf.exp(risk[:, 0]), 1)) - risk[:, 0]


def info_nce(y, embedded):
    logits = tf.matmul(embedded, y + embedded / 4, transpose_b=True)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(y)[0]), logits)


def by_positives(y, predicted):
    return (y - predicted) ** 2 / (1 + tf.reduce_sum(tf.cast(y > 0, tf.float32)))


LOSSES = [dice_and_cross_entropy, cox, info_nce, by_positives]


def standardised(x):
    return x / (ops.std(x, axis=0) + 0.1)


class Router(layers.Layer):
    """Adds a loss that balances its outputs over the batch."""

    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.reduce_mean(tf.nn.softmax(x), 0) ** 2))
        return x


class Running(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight([], "zeros", trainable=False)

    def call(self, x):
        self.seen.assign(0.9 * self.seen + tf.reduce_mean(x))
        return x - 0.1 * self.seen


class Annealing(Running):
    def call(self, x):
        before = tf.convert_to_tensor(self.seen)
        self.seen.assign_add(1.0)
        return x / (1 + before) + 0.1 * self.seen


class Gan(keras.Model):
    """With `shares_tape`, the generator's gradient is taken after the critic has moved."""

    def __init__(self, generator, critic, shares_tape=False, penalty=0.0, wrap=lambda x: x):
        super().__init__()
        self.generator, self.critic = generator, critic
        self.shares_tape, self.penalty = shares_tape, penalty
        self.seeds = keras.random.SeedGenerator(1)
        self.optimizers = [wrap(keras.optimizers.SGD(0.2, momentum=0.5)) for _ in range(2)]
        for optimizer, part in zip(self.optimizers, (critic, generator), strict=True):
            optimizer.build(part.trainable_weights)
        self.options = lambda rows: {}
        self.built = True

    def call(self, x):
        return self.critic(x)

    def train_step(self, data):
        real = data[0]
        noise = keras.random.normal(tf.shape(real), seed=self.seeds)
        with tf.GradientTape(persistent=self.shares_tape) as tape:
            fake = self.generator(noise, training=True)
            scores = self.critic(fake, training=True)
            loss = tf.reduce_mean(tf.nn.softplus(scores) + tf.nn.softplus(-self.critic(real)))
            fooled = tf.reduce_mean(tf.nn.softplus(-scores))
            if self.penalty:
                with tf.GradientTape() as inner:
                    inner.watch(real)
                    judged = self.critic(real, training=True)
                slopes = tf.norm(inner.gradient(judged, real), axis=1)
                loss += self.penalty * tf.reduce_mean((slopes - 1) ** 2)
        self.update(0, tape, loss, self.critic, real)
        if not self.shares_tape:
            with tf.GradientTape() as tape:
                scores = self.critic(self.generator(noise, training=True), training=True)
                fooled = tf.reduce_mean(tf.nn.softplus(-scores))
        self.update(1, tape, fooled, self.generator, real)
        return {"critic": loss, "generator": fooled}

    def update(self, which, tape, loss, part, real):
        weights = part.trainable_weights
        options = self.options(tf.shape(real)[0])
        self.optimizers[which].apply(tape.gradient(loss, weights), weights, **options)
