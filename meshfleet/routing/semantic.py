"""Likeness in meaning, from a small embedding model. Needs the extra `meshfleet[semantic]`."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import trio

from meshfleet.model.errors import InvalidRequest

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

MODEL = "Xenova/all-MiniLM-L6-v2"
NEAREST = 48  # texts further down than this hardly differ in likeness
SPARE = 2000  # vectors kept beyond those of the present roster

_one_at_a_time = threading.Lock()


async def likeness(task: str, texts: Sequence[str]) -> dict[str, float]:
    """The `texts` nearest to `task`, with their cosines. The first call may download the model (23 MB)."""

    def compute() -> dict[str, float]:
        with _one_at_a_time:
            return _model().nearest(task, texts)

    return await trio.to_thread.run_sync(compute, abandon_on_cancel=True)


@cache
def _model() -> "_Model":
    try:
        return _Model()
    except ImportError as error:
        raise InvalidRequest(
            f"Semantic routing needs {error.name}: install 'meshfleet[semantic]', or turn the setting off"
        ) from None


def _fetch(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(MODEL, name), str):
        return cached
    try:
        return hf_hub_download(MODEL, name)
    except Exception as error:  # the hub's client lets those of its HTTP library through
        raise InvalidRequest(f"Semantic routing could not download {MODEL}: {error}") from None


class _Model:
    def __init__(self) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(_fetch("tokenizer.json"))
        tokenizer.padding = None
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the other cores belong to the agents
        self._session = onnxruntime.InferenceSession(_fetch("onnx/model_quantized.onnx"), options)
        self._vectors: dict[str, NDArray[float32]] = {}
        self._roster: tuple[Sequence[str], NDArray[float32]] | None = None

    def nearest(self, task: str, texts: Sequence[str]) -> dict[str, float]:
        import numpy

        if not texts:
            return {}
        if self._roster is None or self._roster[0] != texts:
            known = self._vectors
            wanted = {text: known[text] if text in known else self._embed(text) for text in texts}
            self._vectors = wanted if len(known) > len(wanted) + SPARE else known | wanted
            self._roster = texts, numpy.stack([wanted[text] for text in texts])
        cosines = self._roster[1] @ self._embed(task)
        return {texts[row]: float(cosines[row]) for row in numpy.argsort(-cosines)[:NEAREST]}

    def _embed(self, text: str) -> "NDArray[float32]":
        """One text at a time: in a quantised model, a batch changes the vectors of its members."""
        import numpy

        ids = numpy.array([self._tokenizer.encode(text).ids], dtype=numpy.int64)
        inputs = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": 0 * ids}
        vector: NDArray[float32] = self._session.run(None, inputs)[0][0].mean(axis=0)
        vector /= numpy.linalg.norm(vector)
        return vector
