"""The rules of hlopass's layout that import-linter has no contract of its own for."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, output


class _Listing(Contract):
    def check(self, graph, verbose):
        own = {each for each in graph.modules if each.partition(".")[0] == "hlopass"}
        faults = sorted(
            self.faults({each: graph.find_modules_directly_imported_by(each) & own for each in own})
        )
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault)


class FrontDoors(_Listing):
    """A module whose name starts with an underscore is imported only from within its own package."""

    def faults(self, imports):
        for importer, modules in imports.items():
            for package, _, name in (each.rpartition(".") for each in modules):
                if name.startswith("_") and not f"{importer}.".startswith(f"{package}."):
                    yield f"{importer} imports {package}.{name}"


class NoCircles(_Listing):
    def faults(self, imports):
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            yield " <- ".join(error.args[1])
