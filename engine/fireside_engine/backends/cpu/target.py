"""The kind of processor that kernels are compiled for."""

import os
from dataclasses import dataclass

from llvmlite import binding


@dataclass(frozen=True)
class Target:
    triple: str
    processor: str  # LLVM's name for the baseline

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def avx2(self) -> bool:
        """Whether the vector layer has its AVX2 form, or else the portable one."""
        return self.processor == "x86-64-v3"

    def machine(self) -> binding.TargetMachine:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.processor, opt=3, reloc="static" if self.x86 else "default", jit=True)


def host_target() -> Target:
    """FIRESIDE_CPU=portable chooses the form that any processor runs."""
    features = binding.get_host_cpu_features()
    modern = all(features.get(name) for name in ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"))
    triple = binding.get_process_triple()
    best = "x86-64-v3" if modern else "apple-m1" if triple.startswith(("arm64-apple", "aarch64-apple")) else "generic"
    return Target(triple, "generic" if os.environ.get("FIRESIDE_CPU") == "portable" else best)
