"""What NVIDIA's assembler and Khronos's validator say about a module's code."""

import os
import re
import subprocess
import tempfile

from tests import gpu_tools


def binaries(module, format):
    executables = [each for code in module.code.values() for each in code.values()]
    found = [x.data for each in executables for x in each.binaries if x.format == format]
    assert found, f"the module has no .{format} code"
    return found


def complaints_about_ptx(ptx):
    """Errors, and kernels that spill registers, for an A100 or an H100."""
    complaints = []
    for architecture in ("sm_80", "sm_90"):
        status, log = _run("ptxas", ptx, "--verbose", f"-arch={architecture}", "-o", os.devnull)
        spills = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", log)
        if status or len(spills) != ptx.count(b".entry"):
            complaints.append(log)
        complaints += [f"{name} spills on {architecture}" for name, size in spills if int(size)]
    return complaints


def complaints_about_spirv(spirv):
    status, log = _run("spirv-val", spirv)
    return [log] if status else []


def _run(program, code, *arguments):
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        command = [gpu_tools.program(program), *arguments, file.name]
        child = subprocess.run(command, capture_output=True, text=True)
    return child.returncode, child.stdout + child.stderr
