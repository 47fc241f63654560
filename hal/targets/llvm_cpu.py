"""The llvm-cpu target: one ELF object for each executable and kind of processor."""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence

import llvmlite.binding as llvm

from iree_py.errors import CompileError
from iree_py.hal.codegen.cpu.plan import Machine
from iree_py.hal.compiled import CompiledExecutable, Variant
from iree_py.hal.targets.cpu_objects import Processor
from iree_py.hal.targets.cpu_workers import compile_all
from iree_py.ir.core import Op
from iree_py.spelling import did_you_mean


def _processor(
    name: str, triple: str, features: Sequence[str], rank: int, llvm_cpu: str, machine: Machine
) -> tuple[str, Processor]:
    return name, Processor(
        Variant("llvm-cpu", name, triple, tuple(features), rank), llvm_cpu, machine
    )


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

PROCESSORS = dict(
    [
        _processor(
            "x86-64-v2", _X86, _V2, 2, "x86-64-v2", Machine(16, 16, 32 << 10, 256 << 10, False)
        ),
        _processor("x86-64-v3", _X86, _V3, 3, "x86-64-v3", Machine(32, 16)),
        _processor("x86-64-v4", _X86, _V4, 4, "x86-64-v4", Machine(64, 32, l2_bytes=1 << 20)),
        _processor("aarch64", _ARM, (), 1, "generic", Machine(16, 32, 64 << 10, 1 << 20)),
    ]
)


class LlvmCpuTarget:
    def variants(self, cpus: Sequence[str]) -> list[Variant]:
        names: list[str] = []
        for cpu in cpus:
            if cpu not in (choices := ["host", "all", *PROCESSORS]):
                raise CompileError(f"there is no CPU named {cpu!r}.{did_you_mean(cpu, choices)}")
            names += PROCESSORS if cpu == "all" else [_host() if cpu == "host" else cpu]
        return [PROCESSORS[name].variant for name in dict.fromkeys(names)]

    def compile(
        self, executables: Sequence[Op], variant: Variant, advance: Callable[[], None]
    ) -> list[CompiledExecutable]:
        return compile_all(executables, PROCESSORS[variant.name], advance)


def _host() -> str:
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(
        platform.machine().lower(), platform.machine()
    )
    present = llvm.get_host_cpu_features()
    suitable = [
        processor.variant
        for processor in PROCESSORS.values()
        if processor.variant.triple.startswith(f"{architecture}-")
        and all(present.get(feature) for feature in processor.variant.features)
    ]
    if not suitable:
        raise CompileError(
            f"this machine's processor ({architecture}) is none of {', '.join(PROCESSORS)}; "
            "name the CPU to compile for"
        )
    return max(suitable, key=lambda variant: variant.rank).name


TARGET = LlvmCpuTarget()
