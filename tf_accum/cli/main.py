"""Parses the command line, and turns failures into messages."""

import argparse
import os
import sys
from collections.abc import Sequence

import tensorflow as tf

import tf_accum
from tf_accum import native
from tf_accum.cli import info
from tf_accum.cli.demo import cluster, run


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    options = _parser().parse_args(argv)
    try:
        if options.command == "demo":
            run.main(options, argv)
        elif options.command == "info":
            print(info.describe())
        elif problem := native.unavailable_because():
            raise native.BuildError(problem)
        else:
            print(native.library_path())
    except (ImportError, OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
        print(f"tf-accum: {getattr(error, 'message', error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tf-accum", description="Exact gradient accumulation.")
    parser.add_argument("--version", action="version", version=tf_accum.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the op library now, and print its path")
    commands.add_parser("info", help="show versions, tools, the cache and the chosen components")
    demo = commands.add_parser("demo", help="train a small CNN on batches that are split")
    data = demo.add_mutually_exclusive_group()
    data.add_argument(
        "--dataset",
        default="uci_digits",
        metavar="NAME",
        help="a TFDS image-classification set (default: uci_digits, which needs no network)",
    )
    data.add_argument("--idx-folder", metavar="DIR", help="a folder of MNIST-style IDX files")
    demo.add_argument(
        "--data-dir", metavar="DIR", type=os.path.expanduser, help="where TFDS keeps prepared data"
    )
    demo.add_argument("--epochs", type=_positive, help="default: enough to learn the digits")
    demo.add_argument("--checkpoint-dir", metavar="DIR", help="save here, and resume from here")
    demo.add_argument(
        "--strategy",
        choices=["mirrored", "multiworker", "ps"],
        help="train on two logical devices, or on a cluster of local processes",
    )
    demo.add_argument(
        cluster.OPEN_PORTS,
        action="store_true",
        help="where a cluster cannot have a private network, let it listen on every interface, so "
        "that whoever reaches this machine can run code as you",
    )
    demo.add_argument(
        "--plot",
        default="tf_accum_demo.png",
        metavar="FILE",
        help="where to save the plot (default: %(default)s)",
    )
    demo.add_argument("--as", dest="role", choices=["launcher", "task"], help=argparse.SUPPRESS)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
