"""One contender's process. It replies with a JSON line when ready, and then with one for each line that it is sent."""

import json
import os
import sys
from importlib import import_module
from typing import Any

from jiuzhang_cli.errors import JzError
from jiuzhang_cli.inspection.benchmarks.workload import Workload
from jiuzhang_cli.system import peak_resident_bytes


def serve(contender: str, workload: Workload, once: bool) -> None:
    # Peers print as they please, so replies get stdout to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def reply(values: dict[str, Any]) -> None:
        print(json.dumps(values), file=replies, flush=True)

    module, *variant = contender.split(":")
    extras = [lambda message: reply({"note": message}), *variant] if module.startswith("jz_") else variant
    try:
        engine = import_module(f"jiuzhang_cli.inspection.benchmarks.contenders.{module}").Contender(workload, *extras)
        if once:
            engine.whole_command()
            return
        reply(getattr(engine, "conditions", {}))
        peak_bytes = engine.hardware.peak_bytes if hasattr(engine, "hardware") else peak_resident_bytes
        for line in sys.stdin:
            work = getattr(engine, "warm_up", engine.measure) if line.strip() else engine.measure
            figures, counts_memory = work(), getattr(engine, "counts_memory", True)
            reply(figures | ({"peak memory": [peak_bytes() / 1e6]} if counts_memory else {}))
    except JzError as error:
        reply({"error": str(error), "exit_code": error.exit_code})


if __name__ == "__main__":
    serve(sys.argv[1], Workload(**json.loads(sys.argv[2])), once="--once" in sys.argv[3:])
