"""Build real embeddings by encoding sentences from library docstrings with a small public model."""

import ast
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.inputs import BenchmarkData

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
"""sentence-transformers/all-MiniLM-L6-v2 in ONNX form: 384 dimensions, mean-pooled and L2-normalised."""
REQUIRED_MODULES = ("onnxruntime", "tokenizers", "huggingface_hub")
LIBRARIES = ("numpy", "pandas", "sklearn", "matplotlib", "numba", "scipy")
"""The class label of a sentence is the library that contains it."""
_CACHE_DIRECTORY = Path(__file__).parents[1] / "build"
_SENTENCE_PATTERN = re.compile(r"[A-Z][a-z]*(?: [\w,'()`-]+){4,24}\.")
_BATCH_SIZE = 64


def _iter_sentences() -> Iterator[tuple[str, int]]:
    """Yield each distinct docstring sentence with its library's index in `LIBRARIES`."""
    seen_sentences = set()
    for label, library in enumerate(LIBRARIES):
        for path in sorted(Path(find_spec(library).origin).parent.rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())) if "tests" not in path.parts else ():
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    for sentence in _SENTENCE_PATTERN.findall(" ".join((ast.get_docstring(node) or "").split())):
                        if sentence not in seen_sentences:
                            seen_sentences.add(sentence)
                            yield sentence, label


def _encode_sentences(sentences: tuple[str, ...]) -> np.ndarray:
    """Return unit-norm embeddings of shape (n_sentences, 384)."""
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL_NAME, "tokenizer.json")).compile()
    model = InferenceSession(hf_hub_download(MODEL_NAME, "onnx/model.onnx"))
    tokens = [encoded.ids for encoded in tokenizer.encode_batch(list(sentences), padding=None)]
    vectors, lengths = np.empty((len(tokens), 384), np.float32), np.array([len(ids) for ids in tokens])
    for length in np.unique(lengths):  # a batch of one length needs no padding
        same_length_indices = np.flatnonzero(lengths == length)
        for batch in np.array_split(same_length_indices, -(-len(same_length_indices) // _BATCH_SIZE)):
            ids = np.array([tokens[i] for i in batch], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            vectors[batch] = model.run(None, inputs)[0].mean(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def load_sentence_embeddings(max_sentences: int) -> BenchmarkData:
    """Load sentence embeddings. The first call downloads the model, takes minutes and fills a cache in build/.

    Parameters
    ----------
    max_sentences : int
        Upper limit on the number of rows.

    Returns
    -------
    BenchmarkData
        Shuffled float32 embeddings of shape (n_sentences, 384), labelled by library.
    """
    path = _CACHE_DIRECTORY / f"sentences-{max_sentences}.npz"
    if not path.exists():
        sentences, labels = zip(*islice(_iter_sentences(), max_sentences), strict=True)
        _CACHE_DIRECTORY.mkdir(exist_ok=True)
        np.savez(path, vectors=_encode_sentences(sentences), labels=labels)
    with np.load(path) as archive:
        order = np.random.default_rng(0).permutation(len(archive["labels"]))
        return BenchmarkData(archive["vectors"][order], np.zeros(384, bool), archive["labels"][order])
