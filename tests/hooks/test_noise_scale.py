import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import fit, mlp, regression

# Each example's gradient is G plus unit Gaussian noise in every dimension, so the noise scale is
# DIMENSIONS / |G|^2.
DIMENSIONS, SIGNAL = 200, 0.25
NOISE_SCALE = 1 / SIGNAL**2


@pytest.mark.parametrize(
    ("component", "options", "loss_scale"),
    [
        ("FusedSgd", {}, None),
        ("FusedSgd", {"reduction": "sum"}, 8.0),
        ("GenericUpdate", {}, 8.0),
        ("PortableAccumulator", {}, None),
    ],
)
def test_a_known_noise_scale_with_unequal_weights(component, options, loss_scale):
    sgd = keras.optimizers.SGD(0.0, loss_scale_factor=loss_scale)
    optimizer = tf_accum.AccumulatingOptimizer(
        sgd, 4, noise_scale=True, component=component, **options
    )
    optimizer.build([tf.Variable(tf.zeros([DIMENSIONS]))])
    assert optimizer.statistics() == {}

    @tf.function(jit_compile=component == "PortableAccumulator")
    def run():
        for i in tf.range(400):
            rows = tf.gather([1.0, 2.0, 16.0, 1.0], i % 4)
            grad = SIGNAL + tf.random.stateless_normal([DIMENSIONS], [i, 0]) / tf.sqrt(rows)
            optimizer.apply([optimizer.scale_loss(grad)], weight=rows)

    run()
    found = optimizer.statistics()
    assert found["noise_scale"] == pytest.approx(NOISE_SCALE, rel=0.05)
    assert found["suggested_steps"] == 4
    mean_norm = np.sqrt(DIMENSIONS * (SIGNAL**2 + 1 / 20))
    assert found["gradient_norm"] == pytest.approx(mean_norm * (20 if options else 1), rel=0.15)


def test_a_window_of_one_has_a_norm_but_no_noise_scale():
    optimizer = tf_accum.AccumulatingOptimizer("sgd", 1, noise_scale=True)
    optimizer.apply([tf.constant([3.0, 4.0])], [tf.Variable([0.0, 0.0])])
    assert optimizer.statistics() == {"gradient_norm": 5}
    with pytest.raises(ValueError, match="noise_scale=True"):
        tf_accum.AccumulatingOptimizer("sgd", 1).statistics()


def test_a_window_restored_half_full_is_no_sample(tmp_path):
    saved, restored = (tf_accum.AccumulatingOptimizer("sgd", 3, noise_scale=True) for _ in range(2))
    saved.apply([10.0], [tf.Variable(0.0)])
    path = tf.train.Checkpoint(saved).write(str(tmp_path / "c"))
    tf.train.Checkpoint(restored).read(path).expect_partial()
    variable = tf.Variable(0.0)
    for grad in (11.0, 12.0):
        restored.apply([grad], [variable])
    assert restored.statistics() == {"gradient_norm": 11}


def test_keras_logs_it():
    model = mlp()
    model.compile("sgd", "mse")
    history = fit(tf_accum.accumulate(model, 4, noise_scale=True), regression(64), 4).history
    assert set(history) == {"loss", "gradient_norm", "noise_scale", "suggested_steps"}
    assert history["noise_scale"] == [model.optimizer.statistics()["noise_scale"]]
