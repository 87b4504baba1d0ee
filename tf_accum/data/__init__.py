"""Input pipelines that resume exactly: decoders, parsers and `read_dataset`."""

from tf_accum.data.decoder import Decoder, ExampleDecoder
from tf_accum.data.image_parser import ImageClassificationParser
from tf_accum.data.parser import Parser
from tf_accum.data.reader import read_dataset
from tf_accum.data.token_parser import TokenSequenceParser

__all__ = [
    "Decoder",
    "ExampleDecoder",
    "ImageClassificationParser",
    "Parser",
    "TokenSequenceParser",
    "read_dataset",
]
