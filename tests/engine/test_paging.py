"""Mapped weights are touched ahead of the first run, and nothing else is."""

import threading

import numpy as np

import jiuzhang_cli
from jiuzhang_cli.engine import streaming
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Spec
from jiuzhang_cli.inspection.benchmarks.contenders.ours import LoneSequence
from jiuzhang_cli.system import resident_bytes
from tests.helpers import checkpoints


def test_stretches_stay_within_neighbouring_buffers():
    random = np.random.default_rng(0)
    memory = np.zeros(8 << 20, np.uint8)
    buffers = []
    end = 0
    for _ in range(40):
        gap = int(random.choice([0, 100, 5 * streaming.STRIDE]))
        memory[end : end + gap] = gap > 100
        start = end + gap
        end = start + int(random.integers(1, 100_000))
        buffers.append(Buffer(Spec((end - start,), "uint8"), memory[start:end]))
    memory[end:] = 1
    touched = np.concatenate(list(streaming._stretches(buffers[::-1])))
    assert not touched.any()
    assert len(touched) * streaming.STRIDE > 0.8 * sum(buffer.nbytes for buffer in buffers)


def test_a_table_that_is_only_looked_up_in_stays_on_disk(tmp_path):
    matrix_bytes = 2 * 200_000 * 72
    text = jiuzhang_cli.load(checkpoints.llama(tmp_path, vocab_size=200_000, tie_word_embeddings=False), threads=1).text
    stage = LoneSequence(text, 1, 2).decoding.stage
    before = resident_bytes()
    streaming.touch_ahead(stage.plan, stage.storage)
    for thread in threading.enumerate():
        if thread.name == "jz-paging":
            thread.join()
    assert 0.7 * matrix_bytes < resident_bytes() - before < 1.4 * matrix_bytes  # the output matrix, and not both
