"""Trains a small CNN under MirroredStrategy, with a share of each batch that suits each device."""

import time
from collections.abc import Sequence

import fashion_mnist
import keras
import numpy as np
import tensorflow as tf

import yoke


def find_devices() -> list[str]:
    """Returns the GPUs, or else two logical devices on the CPU."""
    kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
    if kind == "CPU":
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices(kind)[0], halves)
    return [device.name for device in tf.config.list_logical_devices(kind)]


def make_model(classes: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Conv2D(16, 5, strides=2, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(classes),
        ]
    )


def logits(model: keras.Model, images: tf.Tensor) -> tf.Tensor:
    return model(tf.cast(images[..., None], model.compute_dtype) / 255)


def gradients(model: keras.Model, samples: Sequence[tf.Tensor], batch: int) -> list[tf.Tensor]:
    """The loss is divided by the whole batch, so the devices' gradients add up to its mean."""
    with tf.GradientTape() as tape:
        labels = tf.cast(samples[1], tf.int32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits(model, samples[0]))
        loss = tf.nn.compute_average_loss(losses, global_batch_size=batch)
    return list(tape.gradient(loss, model.trainable_variables))


def measure(
    devices: list[str], data: fashion_mnist.Samples, classes: int, batch: int
) -> yoke.FixedWeights:
    """Times each device alone, and returns a policy with their speeds."""
    n, speeds = min(max(batch // len(devices), 1), len(data[1])), []
    for device in devices:
        with tf.device(device):
            model, step, seconds = make_model(classes), tf.function(gradients), []
            for _ in range(9):  # The median leaves out the first call, which compiles.
                start = time.perf_counter()
                step(model, (data[0][:n], data[1][:n]), n)[0].numpy()
                seconds.append(time.perf_counter() - start)
        speeds.append(n / float(np.median(seconds)))
    return yoke.FixedWeights(speeds)


def train(
    devices: list[str],
    policy: yoke.Policy,
    data: fashion_mnist.Samples,
    classes: int,
    batch: int,
    epochs: int,
) -> keras.Model:
    strategy = tf.distribute.MirroredStrategy(devices)
    with strategy.scope():
        model, optimizer = make_model(classes), keras.optimizers.Adam(0.005)

    def replica_step(samples: Sequence[tf.Tensor], size: int) -> None:
        optimizer.apply(gradients(model, samples, size), model.trainable_variables)

    step = tf.function(lambda samples, size: strategy.run(replica_step, (samples, size)))
    cards, random = [yoke.DeviceInfo(name) for name in devices], np.random.default_rng(0)
    for _ in range(epochs):
        order = random.permutation(len(data[1]))
        for indices in np.split(order, range(batch, len(order), batch)):
            shares = yoke.plan(policy, cards, yoke.Workload(len(indices)))
            parts = np.split(indices, np.cumsum(shares)[:-1])
            values = strategy.experimental_distribute_values_from_function(
                lambda replica, parts=parts: tuple(
                    tf.constant(array[parts[replica.replica_id_in_sync_group]]) for array in data
                )
            )
            step(values, len(indices))
    return model


def main() -> None:
    parser = fashion_mnist.flags(__doc__)
    parser.add_argument("--shares", type=yoke.FixedWeights.parse, help="such as 3,1")
    parser.add_argument("--check", action="store_true", help="compare with one device, in float64")
    args = parser.parse_args()
    data, (images, labels), classes = fashion_mnist.read(args.data, args.samples)
    if args.check:
        keras.config.set_floatx("float64")

    devices = find_devices()
    policy = args.shares or measure(devices, data, classes, args.batch)
    cards = [yoke.DeviceInfo(name) for name in devices]
    print("shares", yoke.plan(policy, cards, yoke.Workload(args.batch)), "on", ", ".join(devices))
    model = train(devices, policy, data, classes, args.batch, args.epochs)
    guesses = np.concatenate([np.argmax(logits(model, x), 1) for x in np.array_split(images, 40)])
    print(f"test accuracy {np.mean(guesses == labels):.3f}")

    if args.check:
        alone = train(devices[:1], yoke.EqualSplit(), data, classes, args.batch, args.epochs)
        pairs = zip(model.get_weights(), alone.get_weights(), strict=True)
        print(
            f"the weights are within {max(abs(a - b).max() for a, b in pairs):.1e} of one device's"
        )


if __name__ == "__main__":
    main()
