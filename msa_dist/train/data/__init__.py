"""Files become records, records documents, and documents packed sequences."""

from .corpus import Corpus, load_corpus
from .packing import SequenceStream
from .tokens import load_tokenizer

__all__ = ["Corpus", "SequenceStream", "load_corpus", "load_tokenizer"]
