"""Links one LLVM module for a model, and writes its weights."""

from __future__ import annotations

import re
from typing import Any, BinaryIO

import llvmlite.binding as llvm

from iree_py.compiler import lower
from iree_py.drivers.cpu.linker import runtime_module
from iree_py.errors import CompileError
from iree_py.hal.codegen.cpu.schedules import schedule
from iree_py.hal.compiled import CompiledExecutable
from iree_py.hal.targets.cpu_objects import optimized_module, target_machine
from iree_py.hal.targets.llvm_cpu import PROCESSORS, TARGET
from iree_py.ir import dims
from iree_py.native_output.api_code import define_api
from iree_py.native_output.header import header
from iree_py.native_output.programs import HostPrograms, kernel_symbol


class Library:
    """`name` starts each symbol that it exports. `options` are those of `compile`."""

    def __init__(self, model: object, name: str, **options: Any) -> None:
        variants = TARGET.variants(options.get("cpus", ["host"]))
        if len(variants) != 1 or list(options.get("targets", ["llvm-cpu"])) != ["llvm-cpu"]:
            raise CompileError("Native output is for the target llvm-cpu, and one CPU at a time.")
        processor = PROCESSORS[variants[0].name]
        self.name = re.sub(r"^(?=\d|$)", "model_", re.sub(r"\W", "_", name, flags=re.ASCII))
        self._cpu = processor.variant.name
        self._machine = target_machine(processor)

        program = lower(model, "flow", **options)
        executables = [op for op in program.body.ops if op.name == "flow.executable"]
        plans = {op["sym_name"]: schedule(op, processor.machine) for op in executables}
        kernels = {name: str(optimized_module(plan, processor)) for name, plan in plans.items()}
        launches = {
            name: CompiledExecutable(
                (),
                tuple(plan.launches),
                plan.scratch_bytes,
                plan.worker_scratch_bytes,
                tuple(plan.pack_launches),
                dims.evaluate(plan.packed_bytes, {}),
            )
            for name, plan in plans.items()
        }
        self._programs = HostPrograms(program, launches)
        runtime = runtime_module(processor.variant.triple)
        runtime.data_layout = str(self._machine.target_data)
        exported = define_api(runtime, self.name, self._programs)
        self._module = _link(str(runtime), kernels, exported)

    def llvm_ir(self) -> str:
        return str(self._module)

    def assembly(self) -> str:
        return str(self._machine.emit_assembly(self._module))

    def object_code(self) -> bytes:
        return bytes(self._machine.emit_object(self._module))

    def header(self) -> str:
        return header(self.name, self._cpu, self._programs.signature)

    def write_weights(self, file: BinaryIO) -> None:
        self._programs.weights.write(file)


def _link(runtime: str, kernels: dict[str, str], exported: list[str]) -> Any:
    """Only the API stays visible, so that one program can link many models."""
    context = llvm.create_context()
    module = llvm.parse_assembly(runtime, context)
    for executable, text in kernels.items():
        part = llvm.parse_assembly(text, context)
        for function in part.functions:
            if not function.is_declaration:
                function.name = kernel_symbol(executable, function.name)
        module.link_in(part)
    for function in module.functions:
        if not function.is_declaration and function.name not in exported:
            function.linkage = "internal"
    module.verify()
    return module
