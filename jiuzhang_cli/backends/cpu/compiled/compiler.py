"""Compiles a routine to object code that needs neither Numba nor Python to run."""

from importlib import import_module
from typing import Any, get_type_hints

import numba
from llvmlite import binding, ir
from numba import types

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.language import I64, INT, OPTIONS, record_type


def object_code(path: str, format: Format | None, symbol: str) -> bytes:
    """Compile the function at `path`, such as `rowwise.rope`. The object's one public function is named `symbol`."""
    binding.initialize_native_asmparser()  # a few instructions are spelled out
    module_name, function_name = path.split(".")
    function = getattr(import_module(f"{__package__}.{module_name}"), function_name)
    hints = [hint for name, hint in get_type_hints(function).items() if name != "return"]
    parameters = tuple(INT if hint is int else record_type(hint, format) for hint in hints)
    result = numba.njit(parameters, **OPTIONS)(function).overloads[parameters]

    module = binding.parse_assembly(result.library.get_llvm_str())
    module.link_in(binding.parse_assembly(str(c_entry(result, symbol))))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"

    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=numba.config.CPU_NAME, features=numba.config.CPU_FEATURES, opt=3, jit=True
    )
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = False  # the routines are written in vectors already
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def c_entry(result: Any, symbol: str) -> Any:
    """Build a module with a C function of integers that calls Numba's. A record is passed by its address."""
    context = result.target_context
    parameters = result.signature.args
    returned = result.signature.return_type
    module = context.create_module(symbol)
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * len(parameters)), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    values = []
    for parameter, word in zip(parameters, entry.args, strict=True):
        if parameter is INT:
            values.append(word)
        else:
            record = context.get_value_type(parameter)
            values.append(builder.load(builder.inttoptr(word, record.as_pointer()), typ=record))
    callee = ir.Function(module, context.call_conv.get_function_type(returned, parameters), result.fndesc.mangled_name)
    _, value = context.call_conv.call_function(builder, callee, returned, parameters, values)
    builder.ret(value if isinstance(returned, types.Integer) else I64(0))
    return module
