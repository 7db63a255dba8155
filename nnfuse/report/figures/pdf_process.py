"""Render PDF figures in a worker process while the main process lays out the next figures and renders their PNGs."""

from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import SupportsBytes

from nnfuse.utils.worker_process import WorkerProcess

_WORKER_MODULES = "nnfuse.report.figures.base", "matplotlib.backends.backend_pdf"

PdfSubmitter = Callable[[Callable[[], bytes]], SupportsBytes]
PDF_SUBMITTER: ContextVar[PdfSubmitter | None] = ContextVar("pdf_submitter", default=None)
"""Within `use_pdf_process`, a function that queues a picklable rendering function and returns its deferred result."""


class _DeferredPdf:
    """The result of a queued rendering function. It runs locally if the worker has not started it or has died."""

    def __init__(self, render: Callable[[], bytes], queue: ThreadPoolExecutor, process: WorkerProcess) -> None:
        self._render = render
        self._future = queue.submit(process.call_function, render)
        self._content = b""

    def __bytes__(self) -> bytes:
        if not self._content and not self._future.cancel():
            with suppress(BrokenExecutor):
                self._content = self._future.result()
        self._content = self._content or self._render()
        return self._content


@contextmanager
def use_pdf_process() -> Iterator[None]:
    """Start a worker process and set `PDF_SUBMITTER`. On exit, complete the queued PDFs and kill the process."""
    deferred_pdfs: list[_DeferredPdf] = []
    with ThreadPoolExecutor(1) as queue, WorkerProcess(_WORKER_MODULES) as process:

        def submit_pdf(render: Callable[[], bytes]) -> _DeferredPdf:
            deferred_pdfs.append(_DeferredPdf(render, queue, process))
            return deferred_pdfs[-1]

        queue.submit(process.start_process)
        token = PDF_SUBMITTER.set(submit_pdf)
        try:
            yield
            for pdf in reversed(deferred_pdfs):  # the worker consumes the queue from the other end
                bytes(pdf)
        finally:
            PDF_SUBMITTER.reset(token)
