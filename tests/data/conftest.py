import pytest
import tensorflow as tf


@pytest.fixture
def write_records(tmp_path):
    """Writes each id as a tf.train.Example, and each bytes object as it is."""

    def write(name, ids, compression=""):
        path = str(tmp_path / name)
        with tf.io.TFRecordWriter(path, compression) as writer:
            for record in ids:
                if not isinstance(record, bytes):
                    example = tf.train.Example()
                    example.features.feature["id"].int64_list.value.append(record)
                    record = example.SerializeToString()
                writer.write(record)
        return path

    return write
