"""The routines' object code: kept on disk by processor and source, and linked once for every backend in a process."""

import os
import site
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import source_hash
from pathlib import Path
from typing import Any, NamedTuple

from jiuzhang_cli import system
from jiuzhang_cli.backends.cpu import compiled
from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.processor import target_processor
from jiuzhang_cli.engine.states import PAGE_TOKENS
from jiuzhang_cli.errors import RunError
from jiuzhang_cli.machines import blocks, packing
from jiuzhang_cli.system import PYTHON, child_environment, resident_bytes

CHECKSUM_BYTES = 8
# Each compiler process first spends a second on importing Numba, so more of them gain little.
MOST_COMPILERS = 4
ADVICE = "Set JZ_CACHE to a writable folder."


class Routine(NamedTuple):
    path: str  # a function in `compiled/`, such as "rowwise.rope"
    format: Format | None = None

    @property
    def name(self) -> str:
        """Return the name of the routine's file, and of its function in the object code."""
        return self.path if self.format is None else f"{self.path}-{self.format.name}"

    @classmethod
    def named(cls, name: str) -> "Routine":
        path, _, format = name.partition("-")
        return cls(path, Format[format] if format else None)


@cache
def cache_key() -> str:
    """Hash all that changes the machine code, and nothing about where this package is installed."""
    import llvmlite

    settings = repr((sys.platform, target_processor(), llvmlite.__version__, PAGE_TOKENS))
    paths = [*sorted(Path(compiled.__file__).parent.glob("*.py")), Path(blocks.__file__), Path(packing.__file__)]
    sources = [path.read_bytes() for path in paths]
    return source_hash(b"".join([settings.encode(), *sources, _tables_source()])).hex()


def _tables_source() -> bytes:
    """Read the file of the `gguf` package whose lookup tables are compiled in, without importing it.

    It is sought where the compiler's process would find it, as a script may have put another on its own `sys.path`.
    This process's path is tried last, since only it shows a package that a .pth file adds.
    """
    named = child_environment().get("PYTHONPATH", "").split(os.pathsep)
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    for folder in filter(None, [*named, *users, *site.getsitepackages(), *sys.path]):
        with suppress(OSError):
            return Path(folder, "gguf", "quants.py").read_bytes()
    return b""


def cache_folder() -> Path:
    return system.cache_folder() / "kernels" / cache_key()


def checksum(routine: Routine, code: bytes) -> bytes:
    """Hash the code with its name and key, so that a whole file in the wrong place is not run either."""
    return source_hash(f"{cache_key()}/{routine.name}".encode() + code)


def read_code(folder: Path, routine: Routine) -> bytes | None:
    """Read a routine's object code, or return None if its file is missing or damaged."""
    try:
        content = (folder / routine.name).read_bytes()
    except OSError:
        return None
    code = content[CHECKSUM_BYTES:]
    return code if content[:CHECKSUM_BYTES] == checksum(routine, code) else None


def object_code(routines: Sequence[Routine], threads: int, note: Callable[[str], None]) -> list[bytes]:
    """Return each routine's code, compiling any that the cache lacks. Only that writes or locks anything."""
    folder = cache_folder()
    found = {routine: code for routine in routines if (code := read_code(folder, routine))}
    if missing := [routine for routine in routines if routine not in found]:
        found |= _add_to_cache(folder, missing, threads, note)
    return [found[routine] for routine in routines]


def _add_to_cache(
    folder: Path, routines: Sequence[Routine], threads: int, note: Callable[[str], None]
) -> dict[Routine, bytes]:
    """Compile into the cache or, where that cannot be written, into a folder that lasts only for this call."""
    from tempfile import TemporaryDirectory

    from filelock import FileLock

    note("Compiling the CPU kernels that this run needs. That takes a few seconds, once.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            with FileLock(folder / "lock"):  # so that runs which start together compile once between them
                return _compile(folder, routines, threads)
        reason = "it is read-only"
    except OSError as error:
        reason = str(error.strerror)
        if isinstance(error, NotADirectoryError) and os.environ.get("JZ_CACHE"):
            raise RunError(f"Cannot keep kernels in {folder}: {reason}. {ADVICE}") from error
    note(f"They cannot be kept in {folder}: {reason}. {ADVICE}")
    try:
        with TemporaryDirectory() as temporary:
            return _compile(Path(temporary), routines, threads)
    except OSError as error:
        raise RunError(f"Cannot compile the CPU kernels: {error.strerror}. {ADVICE}") from error


def _compile(folder: Path, routines: Sequence[Routine], threads: int) -> dict[Routine, bytes]:
    """Compile in other processes, so that Numba never takes this one's memory and cores can share the work."""
    missing = [routine for routine in routines if not read_code(folder, routine)]
    complaint = _run_compilers(folder, missing, min(len(missing), threads, MOST_COMPILERS))
    codes = {routine: code for routine in routines if (code := read_code(folder, routine))}
    if len(codes) < len(routines):
        raise RunError(f"Cannot compile the CPU kernels: {complaint or 'the compiler was killed'}")
    return codes


def _run_compilers(folder: Path, routines: Sequence[Routine], count: int) -> str:
    """Run `count` compilers, and return the last line that they wrote.

    They take the routines' numbers, a byte each, from one shared pipe.
    """
    import subprocess

    processor = target_processor()
    environment = {name: value for name, value in child_environment().items() if not name.startswith("NUMBA_")}
    environment["NUMBA_CPU_NAME"] = processor.name
    environment["NUMBA_CPU_FEATURES"] = processor.features
    environment["NUMBA_OPT"] = "0"  # each routine is optimised once, whole, and not again for every function in it
    environment["OPENBLAS_NUM_THREADS"] = "1"
    names = [routine.name for routine in routines]
    command = [*PYTHON, "-m", f"{__package__}.compiler_process", str(folder), *names]
    numbers, filling_end = os.pipe()
    os.write(filling_end, bytes(range(len(routines))))
    os.close(filling_end)
    with ExitStack() as stack:
        stack.callback(os.close, numbers)
        processes = []
        for _ in range(count):
            process = subprocess.Popen(
                command, stdin=numbers, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)  # in case this process is interrupted
        output = b"".join(process.communicate()[0] for process in processes)
    return output.decode(errors="replace").strip().rpartition("\n")[2]


_lock = threading.Lock()
_addresses: dict[Routine, int] = {}
_growths: list[int] = []  # of resident memory, at each loading
_noted: set[str] = set()


@cache
def _linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def load(routines: Iterable[Routine], threads: int, note: Callable[[str], None]) -> Mapping[Routine, int]:
    """Link the routines and return their addresses. Any that the cache lacks are compiled on `threads` cores."""

    def note_once(message: str) -> None:
        if message not in _noted:
            _noted.add(message)
            note(message)

    with _lock:
        if missing := [routine for routine in dict.fromkeys(routines) if routine not in _addresses]:
            before = resident_bytes()
            from llvmlite.binding import ObjectFileRef

            linker = _linker()
            for code in object_code(missing, threads, note_once):
                linker.add_object_file(ObjectFileRef.from_data(code))
            linker.finalize_object()
            _addresses.update({routine: linker.get_function_address(routine.name) for routine in missing})
            _growths.append(resident_bytes() - before)
    return _addresses


def loaded_bytes() -> int:
    """Count the resident memory that loading routines has taken so far."""
    return sum(_growths)
