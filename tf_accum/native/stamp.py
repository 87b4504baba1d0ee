"""Checks a library file before it is loaded, because loading the wrong one can end the process."""

import re
import struct
from pathlib import Path

import tensorflow as tf

from tf_accum.native.toolchain import BuildError

# Written by cc/kernels/exports.cc.
_STAMP = re.compile(rb"tf_accum stamp: tensorflow=([!-~]*) graph_def=(\d+) interface=(\d+)\0")
_INTERFACE = 2
_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"


def check(library: Path, fix: str) -> None:
    """Raises BuildError, ending in `fix`, unless `library` is whole and belongs here."""
    try:
        if not library.is_file():
            raise BuildError(f"{library} is not a file. {fix}")
        content = library.read_bytes()
    except OSError as error:
        raise BuildError(f"Cannot read {library}: {error.strerror}. {fix}") from error
    if _cut_short(content):
        raise BuildError(f"{library} is cut short, at {len(content)} bytes. {fix}")
    stamp = _STAMP.search(content)
    if not stamp:
        raise BuildError(
            f"{library} is not a tf_accum op library: it lacks the stamp from "
            f"cc/kernels/exports.cc. {fix}"
        )
    if int(stamp[3]) != _INTERFACE:
        raise BuildError(
            f"{library} is from another release of tf-accum: it has interface {int(stamp[3])}, and "
            f"this one needs {_INTERFACE}. {fix}"
        )
    release, graph_def = stamp[1].decode(), int(stamp[2])
    if release not in ("", tf.__version__) or graph_def != tf.version.GRAPH_DEF_VERSION:
        raise BuildError(
            f"{library} was built for TensorFlow {release or 'of an unnamed release'} (GraphDef "
            f"version {graph_def}), but this is TensorFlow {tf.__version__} (GraphDef version "
            f"{tf.version.GRAPH_DEF_VERSION}). {fix}"
        )


def _cut_short(content: bytes) -> bool:
    """Whether the section table, which linkers put last, runs past the end."""
    if not content.startswith(_ELF64_LITTLE_ENDIAN):
        return False
    if len(content) < 64:
        return True
    table, entry_size, entries = struct.unpack_from("<Q10xHH", content, 40)
    return bool(table + entry_size * entries > len(content))
