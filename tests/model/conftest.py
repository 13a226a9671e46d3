from functools import partialmethod

import pytest
from torch import nn


@pytest.fixture
def graphs(monkeypatch):
    """Those that modules compile to. Each must be whole, and runs as it was traced."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(nn.Module, "compile", partialmethod(nn.Module.compile, backend=backend, fullgraph=True))
    return graphs
