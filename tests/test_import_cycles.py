"""The import graph of the package, including imports inside functions and under TYPE_CHECKING."""

from graphlib import TopologicalSorter

import grimp


def test_modules_have_no_import_cycles():
    graph = grimp.build_graph("cfg_core", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    # A cycle raises a CycleError that lists its modules.
    import_order = list(TopologicalSorter(imports).static_order())

    assert "cfg_core.api" in import_order
