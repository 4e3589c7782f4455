import shutil
from functools import cache

import pytest

from tests.helpers import encoder_checkpoints


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Give the folder of a family's embedding model, or of its ranker."""
    return cache(lambda family, ranks=False: encoder_checkpoints.encoder(tmp_path_factory.mktemp("e"), family, ranks))


@pytest.fixture
def bert(made, tmp_path):
    """Give a copy to change."""
    return shutil.copytree(made("bert"), tmp_path / "my bert")


@pytest.fixture
def ranker(made, tmp_path):
    return shutil.copytree(made("bert", True), tmp_path / "my ranker")
