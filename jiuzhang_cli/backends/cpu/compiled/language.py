"""What the routines are written with: functions that Numba compiles, and primitives that write LLVM instructions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, overload, register_model

from jiuzhang_cli.backends.cpu.compiled import sizes
from jiuzhang_cli.backends.cpu.compiled.arguments import PACKED_FORMATS, Format

Function = TypeVar("Function", bound=Callable[..., Any])
Builder = Any  # llvmlite's instruction builder
Value = Any  # an LLVM value

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()

# Numba's types, for the signatures of primitives.
INT = types.int64
FLOAT = types.float32
VOID = types.void

# No fast-math: NaN must survive, and the order of a sum must be the one that is written.
OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": False}


class FormatType(types.Type):  # type: ignore[misc]
    """Each format is a type of its own, so Numba compiles a function once for each format that it is given."""

    def __init__(self, format: Format) -> None:
        super().__init__(format.name)
        self.format = format


register_model(FormatType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, I64))
FORMAT = FormatType  # in a signature, any format. The primitive gets it as a `Format` while it is compiled.


def record_type(record: Any, format: Format | None = None) -> Any:
    """Return Numba's type for a named tuple of 64-bit words."""
    word_types = {int: INT, float: types.float64, Format: None if format is None else FormatType(format)}
    return types.BaseTuple.from_types([word_types[field] for field in get_type_hints(record).values()], record)


def compiled(function: Function) -> Function:
    """Let routines call the function. It is compiled when the first of them is."""
    overload(function, jit_options=OPTIONS, strict=False)(lambda *_: function)
    return function


def inlined(function: Function) -> Function:
    overload(function, jit_options=OPTIONS | {"forceinline": True}, strict=False)(lambda *_: function)
    return function


def by_format(plain: Function, packed: Function) -> Function:
    """Make a function that is `plain` or `packed`, as its first argument's format is. Only that one is compiled."""

    def stub() -> None: ...

    def choose(*argument_types: Any) -> Function:
        return packed if argument_types[0].format in PACKED_FORMATS else plain

    overload(stub, jit_options=OPTIONS, strict=False)(choose)
    return cast(Function, stub)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM instructions, callable from routines."""

    def define(emit: Callable[..., Any]) -> Any:
        def stub() -> None: ...

        def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            typed = zip(signature.args, values, strict=True)
            emitted = emit(builder, *(kind.format if isinstance(kind, FormatType) else value for kind, value in typed))
            return context.get_dummy_value() if result is VOID else emitted

        class Template(AbstractTemplate):  # type: ignore[misc]
            key = stub

            def generic(self, arguments: Any, _: Any) -> Any:
                wanted = zip(parameters, arguments, strict=True)
                return result(*(given if parameter is FORMAT else parameter for parameter, given in wanted))

        infer_global(stub, types.Function(Template))
        lower_builtin(stub, *parameters)(lower)
        return stub

    return define


def format_constant(values: dict[Format, int]) -> Any:
    """Make a primitive that gives a format's entry in `values`, or 0, as a constant."""
    return primitive(INT, FORMAT)(lambda builder, format: I64(values.get(format, 0)))


def call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def pointer(builder: Builder, address: Value, element: Any, index: Value) -> Value:
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [index], source_etype=element)


@contextmanager
def rolled_loop(builder: Builder, count: Value) -> Iterator[Value]:
    """Open a loop of at least one turn, and give its index. LLVM may not unroll it, which would slow compiling."""
    before = builder.block
    body = builder.append_basic_block()
    after = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    yield index
    following = builder.add(index, I64(1))
    index.add_incoming(I64(0), before)
    index.add_incoming(following, builder.block)
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, (), name=str(len(module.metadata)))
    loop.operands = (loop, hint)
    builder.cbranch(builder.icmp_signed("<", following, count), body, after).set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def smaller(builder: Builder, a: Value, b: Value) -> Value:
    return call(builder, "llvm.smin.i64", I64, a, b)


ceil_divide = inlined(sizes.ceil_divide)
even_stretch = inlined(sizes.even_stretch)
as_float32 = primitive(FormatType(Format.float32))(lambda builder: I64(Format.float32.value))
