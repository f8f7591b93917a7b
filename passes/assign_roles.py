from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from hlopass.analysis import Role
from hlopass.ir import Module
from hlopass.pipeline import Context, Pass, Requires


@dataclass(frozen=True)
class AssignRoles(Pass):
    """Say which arguments are data, weights or optimizer state, in place of what was given or guessed.

    Each option is a list of argument numbers, or of globs over their names. The hash ignores the roles.

    Before:  func.func @main(%w: tensor<8x8xf32>, %x: tensor<8x8xf32>)
    After:   func.func @main(%w: tensor<8x8xf32>, %x: tensor<8x8xf32> {hlopass.role = "data"})
    """

    data: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    optimizer_state: tuple[str, ...] = ()
    other: tuple[str, ...] = ()

    requires = Requires.NOTHING

    def apply(self, module: Module, context: Context) -> bool:
        chosen = zip(Role, (self.data, self.weights, self.optimizer_state, self.other))
        with module.main.batch():
            names = {port: (str(port.index), port.name or "") for port in module.main.inputs}
            for role, glob in ((role, glob) for role, globs in chosen for glob in globs):
                literal = glob.replace("[", "[[]")  # Names are often such as `params['w']`.
                ports = [
                    port
                    for port, (number, name) in names.items()
                    if glob == number or (name and fnmatchcase(name, literal))
                ]
                if not ports:
                    raise module.main.error(f"'{glob}' matches no argument")
                for port in ports:
                    port.attributes["hlopass.role"] = role.value
        return True
