import subprocess
import sys
from pathlib import Path

import llama_cpp

from jiuzhang_cli.inspection.workload import Figures, Workload


class Contender:
    def __init__(self, workload: Workload, variant: str = "") -> None:
        self.workload, file = workload, Path(workload.scratch, "f16.gguf")
        if not file.exists():  # in another process, so that converting does not count towards this one's memory
            subprocess.run([sys.executable, "-m", "jiuzhang_cli.inspection.to_gguf", workload.folder, file], check=True)
        threads = {"n_threads": workload.threads, "n_threads_batch": workload.threads}
        self.model = llama_cpp.Llama(str(file), n_ctx=1024, flash_attn=variant == "flash", verbose=False, **threads)

    def measure(self) -> Figures:
        return self.workload.time_text(self.model.reset, self.model.eval)
