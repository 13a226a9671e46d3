"""A step's forward and backward passes as one CUDA graph, which the host starts with a single call.

The optimiser stays outside it. It is a few kernels, and its rate changes at every step.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from vitrail.errors import UserError

WARM_UP = 11  # steps: blocks compile in the first, and DDP waits for the device to time each of its first ten

Learning = Callable[[list[Tensor]], list[Tensor]]


class Replay:
    """Calls `passes(inputs)` for some steps, then records it as a CUDA graph and replays that.

    `passes` returns tensors and leaves gradients on the parameters. The shapes of its inputs must never change.
    """

    def __init__(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._parameters, self._device, self.calls = list(parameters), device, 0

    def __call__(self, passes: Learning, inputs: list[Tensor]) -> list[Tensor]:
        self.calls += 1
        if self.calls <= WARM_UP:
            with recording_stream(self._device):
                return passes(inputs)
        if self.calls == WARM_UP + 1:
            self._record(passes, inputs)
        for graph_input, new_input in zip(self._inputs, inputs, strict=True):
            assert new_input.shape == graph_input.shape, "a graph replays the shapes that it recorded"
            graph_input.copy_(new_input)
        self._graph.replay()
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        return self._result

    def _record(self, passes: Learning, inputs: list[Tensor]) -> None:
        """Record the graph. No parameter has a gradient now, so each replay overwrites the last one's."""
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        try:  # `thread_local`, since other threads go on copying batches and checkpoints
            with torch.cuda.graph(self._graph, stream=_stream(self._device), capture_error_mode="thread_local"):
                self._result = passes(self._inputs)
        except RuntimeError as error:
            if "captur" not in str(error):
                raise
            raise UserError(
                "`cuda_graphs` cannot record this stage, most likely because its network or its loss reads a value "
                f"from the GPU or copies one to it. Turn it off. CUDA said: {str(error).splitlines()[0]}"
            ) from error
        self._gradients = [parameter.grad for parameter in self._parameters]


@contextmanager
def recording_stream(device: torch.device) -> Iterator[None]:
    """Run the block on the side stream that graphs are recorded on.

    The default stream cannot be recorded, and autograd keeps to the stream on which it first met a parameter.
    """
    current, stream = torch.cuda.current_stream(device), _stream(device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
