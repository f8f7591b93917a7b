"""The passes and the hash, as whole processes."""

import sys

from benchmarks.measuring import HLOPASS, bridge_command, medians, once, peer

_TYPE = "tensor<8x8xf32>"
_CONSTANTS = """
import sys, ml_dtypes, numpy as np, hlopass
module = hlopass.parse("func.func @main() { return }")
for seed in range(8):
    values = np.random.default_rng(seed).random(125_000_000 // np.dtype(sys.argv[2]).itemsize, np.float32)
    module.main.add_output(module.main.terminator.insert_constant(values.astype(sys.argv[2])))
module.save(sys.argv[1])
"""


def against_the_floor(corpus, scratch):
    case = corpus / "big/llama_train_80"
    source = case / "in.mlir"
    floor, with_jax, bridge, digest, usage = medians(
        peer("floor", source),
        peer("floor", source, "--with-jax"),
        bridge_command(case),
        [HLOPASS, "hash", source],
        [HLOPASS, "--help"],
        rounds=11,
    )
    yield "Command", "Seconds", "Peak MB", "Baseline", "Seconds", "Ratio"
    for name, cost, base_name, base in (
        ("`run --pipeline bridge`", bridge, "floor with jax", with_jax),
        ("`hash`", digest, "floor", floor),
        ("`--help`", usage, "floor", floor),
    ):
        yield (
            name,
            f"{cost.seconds:.2f}",
            f"{cost.megabytes:.0f}",
            base_name,
            f"{base.seconds:.2f}",
            f"{cost.seconds / base.seconds:.2f}",
        )


def _chain(count, step, rest="", attributes=""):
    ops = "\n".join(f"%v{index + 1} = {step(index)}" for index in range(count))
    header = f"func.func @main(%v0: {_TYPE} {{{attributes}}}) -> {_TYPE}"
    return f"{header} {{\n{ops}\nreturn %v{count} : {_TYPE}\n}}\n{rest}"


def _function(name):
    body = f"%y = stablehlo.sine %x : {_TYPE}\nreturn %y : {_TYPE}"
    return f"func.func {name}(%x: {_TYPE}) -> {_TYPE} {{\n{body}\n}}\n"


def _ops(count):
    return _chain(count, lambda index: f"stablehlo.add %v{index}, %v0 : {_TYPE}")


def _sites(count):
    kernel = f"module @k {{\n{_function('@main')}}}"
    return _chain(count, lambda index: f"stablehlo.custom_call @k(%v{index}) : ({_TYPE}) -> {_TYPE}", kernel)


def _functions(count):
    functions = "".join(_function(f"private @f{index}") for index in range(count))
    return _chain(count, lambda index: f"call @f{index}(%v{index}) : ({_TYPE}) -> {_TYPE}", functions)


def _devices(count):
    order = ",".join(map(str, reversed(range(count))))

    def sharding(rows):
        return f'mhlo.sharding = "{{devices=[{rows},{count // rows}]{order}}}"'

    def constraint(index):
        attributes = sharding(2 << index % 4)
        return f"stablehlo.custom_call @Sharding(%v{index}) {{{attributes}}} : ({_TYPE}) -> {_TYPE}"

    return _chain(40, constraint, attributes=sharding(4))


def scaling(corpus, scratch):
    yield "Ten times the", "From", "Command", "Seconds", "Time ratio", "Memory ratio"
    for name, make, count in (
        ("ops", _ops, 20_000),
        ("sites", _sites, 3000),
        ("functions", _functions, 2000),
        ("devices", _devices, 896),
    ):
        paths = [scratch / "small.mlir", scratch / "large.mlir"]
        for path, size in zip(paths, (count, count * 10)):
            path.write_text(make(size))
        for command in (["run", "--pipeline", "bridge"], ["hash"]):
            small, large = medians(*([HLOPASS, *command, path] for path in paths), rounds=3)
            ratios = (f"{large.seconds / small.seconds:.1f}", f"{large.megabytes / small.megabytes:.1f}")
            yield name, f"{count:,}", f"`{command[0]}`", f"{small.seconds:.2f}", *ratios


def large_constants(corpus, scratch):
    yield "1 GB of", "Command", "Seconds", "Peak memory / file"
    path = scratch / "in.mlirbc"
    for dtype in ("float32", "bfloat16"):
        once([sys.executable, "-c", _CONSTANTS, path, dtype])
        for command in (["run", "--pipeline", "bridge", "-o", scratch / "out.mlirbc"], ["hash"]):
            cost = once([HLOPASS, *command, path])
            yield (
                dtype,
                f"`{command[0]}`",
                f"{cost.seconds:.1f}",
                f"{cost.megabytes * 2**20 / path.stat().st_size:.2f}",
            )
