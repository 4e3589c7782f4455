"""Links the routines' object code into this process. Code never changes, so every backend shares it."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from jiuzhang_cli.backends.cpu.cache import Routine, object_code
from jiuzhang_cli.system import resident_bytes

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
