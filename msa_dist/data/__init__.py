"""Files become records, records documents, and documents packed sequences."""

from msa_dist.data.corpus import Corpus, load_corpus
from msa_dist.data.packing import SequenceStream
from msa_dist.data.tokenizer import load_tokenizer

__all__ = ["Corpus", "SequenceStream", "load_corpus", "load_tokenizer"]
