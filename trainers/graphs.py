"""torch's CUDA graphs, as capturing a step needs them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch


class Graph:
    """What is captured is not run. `replay` runs it, on the same memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._graph = device, torch.cuda.Stream(device), torch.cuda.CUDAGraph()

    def warm_up[Result](self, work: Callable[[], Result]) -> tuple[Result, bool]:
        """Run it where it will be captured, so that libraries set themselves up. Says whether the host waited."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._aside(), warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode(mode or "warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return result, any("called a synchronizing" in str(warning.message) for warning in caught or ())

    def capture[Result](self, work: Callable[[], Result]) -> Result:
        generator = torch.cuda.default_generators[self._device.index]
        state, pool = generator.clone_state(), torch.cuda.graph_pool_handle()
        try:
            # Other threads pin memory and watch NCCL meanwhile.
            with self._aside(), torch.cuda.graph(self._graph, pool, self._stream, "thread_local"):
                return work()
        except Exception:
            # After a failed capture, torch 2.11 leaves the generator and the allocator as if it were still going on.
            generator.graphsafe_set_state(state)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
                torch._C._cuda_releasePool(self._device.index, pool)
            raise

    def replay(self) -> None:
        self._graph.replay()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)
