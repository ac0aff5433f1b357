"""An import-linter contract for the cycles that its own `acyclic_siblings` does not look for."""

from importlinter import Contract, ContractCheck, output


class AcyclicPackages(Contract):
    """Nothing that a package's `__init__` imports may lead back to it."""

    def check(self, graph, verbose):
        cycles = [
            (package, *chain)
            for package in sorted(graph.modules)
            if not graph.is_module_squashed(package) and graph.find_children(package)
            for imported in sorted(graph.find_modules_directly_imported_by(package))
            if (chain := graph.find_shortest_chain(imported, package))
        ]
        return ContractCheck(kept=not cycles, metadata={"cycles": cycles})

    def render_broken_contract(self, check):
        for cycle in check.metadata["cycles"]:
            output.print_error(" -> ".join(cycle))
