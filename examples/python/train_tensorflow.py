"""Trains a small CNN under MirroredStrategy, with a share of each batch that suits each device."""

import fashion_mnist
import keras
import tensorflow as tf

import yoke.keras


def find_devices() -> list[str]:
    """Returns the GPUs, or else two logical devices on the CPU."""
    kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
    if kind == "CPU":
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices(kind)[0], halves)
    return [device.name for device in tf.config.list_logical_devices(kind)]


def make_model(classes: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Reshape((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(16, 5, strides=2, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(classes),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.005), loss, metrics=["accuracy"])
    return model


def main() -> None:
    parser = fashion_mnist.flags(__doc__)
    parser.add_argument("--shares", type=yoke.FixedWeights.parse, help="such as 3,1")
    parser.add_argument("--check", action="store_true", help="compare with one device, in float64")
    args = parser.parse_args()
    training, test, classes = fashion_mnist.read(args.data, args.samples)
    if args.check:
        keras.config.set_floatx("float64")
    options = {"batch_size": args.batch, "epochs": args.epochs, "verbose": 0}
    shares = args.shares.values if args.shares else None

    devices = find_devices()
    with tf.distribute.MirroredStrategy(devices).scope():
        model = make_model(classes)
    history = yoke.keras.fit(model, *training, validation_data=test, shares=shares, **options)
    print("shares", history.shares, "on", ", ".join(devices))
    print(f"test accuracy {history.history['val_accuracy'][-1]:.3f}")

    if args.check:
        alone = make_model(classes)
        alone.fit(*training, validation_data=test, **options)
        pairs = zip(model.get_weights(), alone.get_weights(), strict=True)
        difference = max(abs(ours - theirs).max() for ours, theirs in pairs)
        print(f"the weights are within {difference:.1e} of one device's")


if __name__ == "__main__":
    main()
