"""Runs many random graphs, and prints the smallest part of each one that fails.

Usage: python -m tests.fuzz FIRST LAST [--cpu x86-64-v3] [--device URI] [--only matmul,conv]

Each run has a process of its own, so a crash is one more failure.
"""

import argparse
import os
import signal
import sys
import traceback

import iree_py
from iree_py.ir.core import Module
from iree_py.ir.printer import print_module
from iree_py.tensor.passes.dce import dce
from tests.random_graphs import Graph, make_case, random_graph

GUARDED = ("cpu://?threads=2&guard=after", "cpu://?threads=1&guard=before")
TARGETS = {"cpu": "llvm-cpu", "opencl": "opencl", "cuda": "cuda"}
SECONDS_A_GRAPH = 300


def check_compiled(graph, devices=GUARDED, cpu="host"):
    targets = {TARGETS[uri.partition(":")[0]] for uri in devices}
    module = iree_py.compile(graph.module, targets=targets, cpus=[cpu])
    for uri in devices:
        with iree_py.Session(module, devices=[uri]) as session:
            for case in graph.cases:
                case.check(session.run(case.inputs))


def fails(graph, options, report=False):
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(SECONDS_A_GRAPH)
            check_compiled(graph, options.device or GUARDED, options.cpu)
            os._exit(0)
        except Exception:
            if report:
                print(traceback.format_exc(limit=-3), flush=True)
        os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0 and report:
        print(f"The process ended with {signal.Signals(-status).name}.")
    return status != 0


def ending_at(graph, value):
    """The graph with `value` as its one output."""
    copies = {}
    module = Module(graph.module.body.clone(copies), graph.module.weights)
    module.main.regions[0].terminator.set_operands([copies[value]])
    module.main.attributes["output_names"] = ("y",)
    dce(module)
    return Graph(module, [make_case(case.label, module, case.inputs) for case in graph.cases])


def shrunk(graph, options):
    """Follow failing values back from the outputs, as far as one of them still fails."""
    smallest, suspects = graph, graph.module.main.regions[0].terminator.operands
    while True:
        parts = ((x, ending_at(graph, x)) for x in dict.fromkeys(suspects) if x.op)
        value, part = next(((x, part) for x, part in parts if fails(part, options)), (None, None))
        if part is None:
            return smallest
        smallest, suspects = part, value.op.operands


def main():
    parser = argparse.ArgumentParser(description="Compare compiled code with the evaluator.")
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--cpu", default="host")
    parser.add_argument("--device", action="append", metavar="URI")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--only", type=lambda text: text.split(","), metavar="RECIPES")
    options = parser.parse_args()
    # Loads the compiler once, before any fork. Compiling starts no thread that outlives it.
    iree_py.compile(random_graph(0, steps=1).module)
    failures = []
    for seed in range(options.first, options.last + 1):
        graph = random_graph(seed, steps=options.steps, only=options.only)
        if fails(graph, options):
            failures.append(seed)
            graph = shrunk(graph, options)
            print(f"// Seed {seed}\n{print_module(graph.module)}")
            fails(graph, options, report=True)
    print(f"Seeds that failed: {failures or 'none'}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
