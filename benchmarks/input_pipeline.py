"""Times `read_dataset` against the same pipelines written by hand.

Run it as `python -m benchmarks.input_pipeline`. In each round the two contenders take a turn each,
in alternating order. A ratio is the median over rounds of `read_dataset`'s time over the other's,
so load that comes and goes cancels out; the target is at most 1.05. The interval holds the true
median with about 95% confidence: if it is wide, the machine is busy or the rounds are too few. CPU
time, over all threads, depends less on other load than wall time does. Start-up, the wait for
an iterator's first micro-batch, is paid once a run, so it has a column of its own.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_accum.data import (
    ExampleDecoder,
    ImageClassificationParser,
    TokenSequenceParser,
    read_dataset,
)

FILES = 8
BATCH_SIZE = 64
SHUFFLE_BUFFER = 4096
IMAGE_FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64),
}
TOKEN_FEATURES = {"tokens": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}
TRAINING = {
    "batch_size": BATCH_SIZE,
    "is_training": True,
    "epochs": None,
    "shuffle_buffer": SHUFFLE_BUFFER,
}

Contenders = tuple[tf.data.Dataset, tf.data.Dataset]


def write_files(prefix: Path, examples: list[tf.train.Example], count: int) -> list[str]:
    records = [example.SerializeToString() for example in examples]
    paths = [f"{prefix}-{index}" for index in range(FILES)]
    for path in paths:
        with tf.io.TFRecordWriter(path) as writer:
            for index in range(count // FILES):
                writer.write(records[index % len(records)])
    return paths


def records_by_hand(paths: list[str]) -> tf.data.Dataset:
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths), seed=1)
    records = files.interleave(
        tf.data.TFRecordDataset, FILES, block_length=32, num_parallel_calls=tf.data.AUTOTUNE
    )
    return records.shuffle(SHUFFLE_BUFFER, seed=1).repeat()


def images(folder: Path, count: int) -> Contenders:
    """32 x 32 PNGs, shifted and flipped."""
    rng = np.random.default_rng(0)
    examples = [tf.train.Example() for _ in range(256)]
    for label, example in enumerate(examples):
        png = tf.io.encode_png(rng.integers(0, 64, [32, 32, 3], np.uint8)).numpy()
        example.features.feature["image"].bytes_list.value.append(png)
        example.features.feature["label"].int64_list.value.append(label)
    paths = write_files(folder / "images", examples, count)

    def parse(position: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, IMAGE_FEATURES)
        image = tf.image.convert_image_dtype(tf.io.decode_png(example["image"], 3), tf.float32)
        image = tf.pad(image, [[4, 4], [4, 4], [0, 0]])
        image = tf.image.stateless_random_crop(image, [32, 32, 3], tf.stack([1, position]))
        image = tf.image.stateless_random_flip_left_right(image, tf.stack([2, position]))
        return image, example["label"]

    by_hand = records_by_hand(paths).enumerate().map(parse, tf.data.AUTOTUNE).batch(BATCH_SIZE)
    parser = ImageClassificationParser(max_shift=4, flip=True)
    ours = read_dataset(paths, decoder=ExampleDecoder(IMAGE_FEATURES), parser=parser, **TRAINING)
    return ours, by_hand.prefetch(tf.data.AUTOTUNE)


def tokens(folder: Path, count: int) -> Contenders:
    """16 to 255 tokens a record, padded by micro-batch: so little work that overhead shows."""
    rng = np.random.default_rng(0)
    examples = [tf.train.Example() for _ in range(256)]
    for example in examples:
        ids = rng.integers(1, 32_000, rng.integers(16, 256))
        example.features.feature["tokens"].int64_list.value.extend(ids)
    paths = write_files(folder / "tokens", examples, count)

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, ...]:
        ids = tf.io.parse_single_example(record, TOKEN_FEATURES)["tokens"]
        return ids[:-1], ids[1:], tf.ones_like(ids[1:], tf.float32)

    by_hand = records_by_hand(paths).map(parse, tf.data.AUTOTUNE).padded_batch(BATCH_SIZE)
    decoder, parser = ExampleDecoder(TOKEN_FEATURES), TokenSequenceParser()
    ours = read_dataset(paths, decoder=decoder, parser=parser, pad=True, **TRAINING)
    return ours, by_hand.prefetch(tf.data.AUTOTUNE)


def timer(dataset: tf.data.Dataset, batches: int) -> Callable[[], tuple[float, float, float]]:
    """Returns a function that gives wall and CPU seconds for `batches`, and start-up seconds."""

    # In a graph, so that Python is not timed.
    @tf.function
    def drain(iterator: tf.data.Iterator) -> None:
        for _ in tf.range(batches):
            next(iterator)

    def run() -> tuple[float, float, float]:
        # A new iterator each turn: one left alive would prefetch during the other's turn.
        start = time.perf_counter()
        iterator = iter(dataset)
        next(iterator)
        wall, cpu = time.perf_counter(), time.process_time()
        drain(iterator)
        return time.perf_counter() - wall, time.process_time() - cpu, wall - start

    run()
    return run


def summary(ratios: np.ndarray) -> str:
    """Formats the median, with the interval that a sign test gives it."""
    ordered = np.sort(ratios)
    outside = max(0, math.floor((len(ordered) - 1) / 2 - 0.98 * math.sqrt(len(ordered))))
    return f"{np.median(ordered):.3f} ({ordered[outside]:.2f} to {ordered[-1 - outside]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    parser.add_argument("--records", type=int, default=8192, help="records in an epoch")
    arguments = parser.parse_args()
    # A turn includes one change of epoch.
    batches = 3 * arguments.records // 2 // BATCH_SIZE

    print("| Workload | Examples/s, ours / by hand | Wall ratio | CPU ratio | Start-up s |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for workload in (images, tokens):
            timers = [timer(d, batches) for d in workload(Path(folder), arguments.records)]
            seconds = np.empty([2, arguments.rounds, 3])  # By contender, round and measure.
            for turn in range(arguments.rounds):
                for index in (turn % 2, 1 - turn % 2):
                    seconds[index, turn] = timers[index]()
            ours, by_hand = batches * BATCH_SIZE / np.median(seconds[..., 0], axis=1)
            wall, cpu = map(summary, (seconds[0] / seconds[1]).T[:2])
            start_up = " / ".join(f"{s:.2f}" for s in np.median(seconds[..., 2], axis=1))
            print(
                f"| {workload.__name__} | {ours:,.0f} / {by_hand:,.0f} | {wall} | {cpu} "
                f"| {start_up} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
