"""The child process that compiles kernels with Numba: `python -m ... FOLDER`, with a list of kernels on stdin.

Compiling holds the GIL and cannot be stopped, and Numba costs a second and 100 MB to load. This way the program that
uses the kernels pays for none of it: it only links the object files that appear in the folder.
"""

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np
from llvmlite import binding

from fireside_engine.backends.cpu import serve
from fireside_engine.backends.cpu.kernels import Kernel
from fireside_engine.backends.cpu.kernels.check import SAMPLE_BYTES
from fireside_engine.backends.cpu.library import HELPER_WORDS, SELF_CHECK, as_function, link, store, symbol
from fireside_engine.backends.cpu.memory import address
from fireside_engine.backends.cpu.target import Target, candidates
from fireside_engine.backends.cpu.team import SERVE


def _entry(kernel: Kernel) -> tuple[Callable[..., None], int]:
    """A function for Numba, and how many int64 it takes."""
    if kernel == SERVE:
        return serve.serve, 2
    module, _, name = kernel.name.rpartition(".")
    declared = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    body = serve.staged(lambda *words: declared.stage(list(words), dict(kernel.constants)))

    def of_the_plan(arguments: int, item: int, scratch: int) -> None:
        body(arguments, item, scratch)

    def helper(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> None:
        body(a, b, c, d, e, f, g, h)

    return (helper, HELPER_WORDS) if declared.is_helper else (of_the_plan, 3)


def compile_kernel(kernel: Kernel, target: Target) -> binding.ModuleRef:
    """An optimised module with one symbol, which needs nothing from Numba or Python."""
    function, parameters = _entry(kernel)
    compiled = numba.cfunc(numba.void(*[numba.int64] * parameters), error_model="numpy", _nrt=False)(function)
    module = binding.parse_assembly(compiled.inspect_llvm().replace("noinline", "alwaysinline"))  # into its wrapper
    for each in [*module.functions, *module.global_variables]:
        if each.name == compiled.native_name:
            each.name = symbol(kernel)
        elif not each.is_declaration:
            each.linkage = binding.Linkage.internal
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # the layer has done that
    builder = binding.create_pass_builder(target.machine(), options)
    builder.getModulePassManager().run(module, builder)
    return module


def _run_self_check(target: Target, code: bytes) -> None:
    linker = link(target, [code])
    compare = as_function(linker.get_function_address(symbol(SELF_CHECK)), 3)
    samples, differences = (
        np.random.default_rng(0).integers(256, size=(999, SAMPLE_BYTES), dtype=np.uint8),
        np.zeros(1, np.int64),
    )
    arguments = np.array([address(samples), address(differences)], np.int64)
    for item in range(len(samples)):
        compare(address(arguments), item, 0)
    if differences[0]:
        sys.exit(f"the {target.name} form disagrees with the portable one")


def main() -> None:
    folder, target = Path(sys.argv[1]), candidates()[0]
    for name, constants in ast.literal_eval(sys.stdin.read()):
        kernel = Kernel(name, constants)
        code = target.machine().emit_object(compile_kernel(kernel, target))
        if kernel == SELF_CHECK:
            _run_self_check(target, code)
        store(folder, kernel, code)


if __name__ == "__main__":
    main()
