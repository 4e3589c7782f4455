"""Files of weights with no configs: a whole picture model, its denoiser, or a part such as its VAE."""

from collections.abc import Callable
from pathlib import Path

from jiuzhang_cli.checkpoints.comfy.quantisation import restored_tensors
from jiuzhang_cli.checkpoints.formats.stored import TensorFile, Tensors
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.sources.source import Source

# From a file's tensors to the part's, named and shaped as in a diffusers folder.
Layout = Callable[[Tensors], Tensors]


class SingleFile(Source):
    """A model in one file, presented as a diffusers folder. `companion` is a real one, and supplies the rest."""

    borrows_configs = True  # or else they are inferred from the tensors

    def __init__(self, name: str, stored: TensorFile, companion: Source, folder: Path) -> None:
        super().__init__(name, folder)
        self.path = stored.file.location
        self.companion = companion


class PartFile(Source):
    """Weights that take the place of one part's. They are checked against the plans of the model's own config."""

    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(str(path), path.parent)
        stored = open_tensors(path)
        self._part = stored._replace(tensors=layout(restored_tensors(stored)))

    def embedded_part(self, stem: str) -> TensorFile:
        return self._part


class PartFiles:
    """One source for each path, so that a later request finds the weights that are already held."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._opened: dict[Path, PartFile] = {}

    def get(self, path: Path | None) -> PartFile | None:
        if path is None:
            return None
        if path.absolute() not in self._opened:
            self._opened[path.absolute()] = PartFile(path, self._layout)
        return self._opened[path.absolute()]
