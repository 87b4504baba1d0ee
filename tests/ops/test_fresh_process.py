import json

import tensorflow as tf

from tests.ops.harness import Accumulator
from tests.support import run_python
from tf_accum.native import library_path

LOADER = """
import json, pathlib, sys
import tensorflow as tf

library, folder = sys.argv[1], pathlib.Path(sys.argv[2])
tf.load_op_library(library)

model = tf.saved_model.load(str(folder / "model"))
weights = [float(model.step(value)) for value in (1.0, 3.0, 5.0, 7.0)]

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    graph = tf.compat.v1.GraphDef.FromString((folder / "graph.pb").read_bytes())
    tf.import_graph_def(graph, name="")
    counts = [int(session.run("count:0", {"gradient:0": value})) for value in (1.0, 5.0)]
    mean = float(session.run("mean:0"))

assert "tf_accum" not in sys.modules
print(json.dumps([weights, counts, mean]))
"""


class Model(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(10.0)

    @tf.function(input_signature=[tf.TensorSpec([])])
    def step(self, gradient):
        Accumulator([[]], shared_name="saved").update([gradient], [self.weight], steps=2)
        return self.weight.read_value()


def test_a_graph_and_a_saved_model_need_only_the_library(tmp_path):
    tf.saved_model.save(Model(), str(tmp_path / "model"))
    with tf.Graph().as_default() as graph:
        accumulator = Accumulator([[]], owner="node")
        gradient = tf.compat.v1.placeholder(tf.float32, name="gradient")
        tf.identity(accumulator.apply([gradient]).count, name="count")
        tf.identity(accumulator.take(2).values[0], name="mean")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())

    printed = run_python("-c", LOADER, library_path(), tmp_path).stdout
    assert json.loads(printed) == [[10, 8, 8, 2], [1, 2], 3]
