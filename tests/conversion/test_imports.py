"""The modules of `conversion/` import each other in one direction."""

from graphlib import TopologicalSorter
from pathlib import Path

import diffperf.conversion
from tests.test_layers import imports


def test_conversion_has_no_import_cycle():
    paths = {path.stem: path for path in Path(diffperf.conversion.__file__).parent.glob("[a-z]*.py")}
    graph = {
        module: {name.split(".")[2] for name in imports(path) if name.startswith("diffperf.conversion.")}
        for module, path in paths.items()
    }
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("saving") < order.index("network") < order.index("converting")
