"""The plan core's parts: buffers, traits, kinds of state, the weight cache, and that none of them needs Torch."""

import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
import torch

from jiuzhang_cli.backends.gpu.self_check import trials
from jiuzhang_cli.backends.passes.rewrites import rewritten
from jiuzhang_cli.backends.reference.backend import ReferenceBackend
from jiuzhang_cli.checkpoints.weights import RandomWeights, manifest
from jiuzhang_cli.engine.buffers import Buffer, spec_of
from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.machine import MACHINES, Machine
from jiuzhang_cli.engine.memory import lay_out_in_blocks, lifetimes
from jiuzhang_cli.engine.plan import Plan, PlanError, Spec
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.engine.states import kept_states
from jiuzhang_cli.engine.verifier import verify
from jiuzhang_cli.engine.weights import Residency
from jiuzhang_cli.machines.caches import by_row
from jiuzhang_cli.machines.packing import packed_spec
from tests.helpers.cases import cases

WITHOUT_TORCH = """
import sys
import numpy as np
from jiuzhang_cli.backends.gpu.backend import GpuBackend
from jiuzhang_cli.backends.gpu.self_check import DOMAIN, trials
from jiuzhang_cli.backends.passes.rewrites import widen_vectors
from jiuzhang_cli.backends.reference.backend import ReferenceBackend
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.inspection.tracing.recorder import Recorder
from jiuzhang_cli.runtime import devices
from jiuzhang_cli.runtime.budget import PartPlans, choose_placement

class NoKernels(ReferenceBackend):
    lower = staticmethod(widen_vectors)
    def binder(self, *_):
        return lambda steps, *_: [int] * len(steps)

class Zeros:
    domain = DOMAIN
    def __init__(self, plan):
        self.specs = plan.specs
    def spec(self, name):
        spec = self.specs[name]
        return spec if spec.is_packed else spec._replace(dtype="bfloat16")
    def buffer(self, name, piece):
        return Buffer(self.spec(name), np.zeros(self.spec(name).nbytes, np.uint8))

device = devices.find_device("cpu" if devices.may_have_gpu() else "auto")
records = []
for backend, dry in [(NoKernels(), False), (ReferenceBackend(), True), (GpuBackend({DOMAIN: "float16"}), True)]:
    for plan, runs in trials():
        choose_placement([PartPlans([plan], {}, True, True)], backend, 1)
        scheduler = Scheduler(backend, Recorder([lambda record, _: records.append(record)], False), dry, device)
        stage = scheduler.load(plan, Zeros(plan))
        for inputs in runs:
            assert (scheduler.run(stage, **inputs)["y"].owner is None) == dry
assert len(records) > 100 and "torch" not in sys.modules
"""


def test_planning_loading_running_and_tracing_need_no_torch():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)


def product_plan(width=64):
    builder = Builder("demo", "text")
    return builder.finish(y=call("linear", builder.input("x", 1, width), builder.root.weight(16, width)))


def weights_for(plan):
    return RandomWeights(plan.domain, manifest([plan]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_widens_as_torch_widens_it(dtype):
    narrow = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = Device().allocate(Spec(tuple(narrow.shape)))
    wide.write(narrow)
    torch.testing.assert_close(wide.torch(), narrow.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("error")
def test_read_only_memory_becomes_a_tensor_with_no_copy_or_warning():
    buffer = Buffer.of(np.frombuffer(np.arange(4, dtype=np.float32).tobytes(), np.float32))
    address = buffer.address
    tensor = buffer.torch()
    del buffer
    assert tensor.tolist() == [0, 1, 2, 3] and tensor.data_ptr() == address


def test_a_weight_is_packed_only_if_its_spec_says_so():
    plan = product_plan()
    q8 = packed_spec(plan.specs["weight"], "q8")
    packed = verify(plan.with_specs({"weight": q8}))
    assert Plan.from_json(packed.to_json()).specs["weight"].format == "q8"
    for name, message in [("plain", "cannot feed"), ("q4", "not a q4 matrix"), ("q5", "no storage format")]:
        with pytest.raises(PlanError, match=message):
            verify(plan.with_specs({"weight": q8._replace(format=name)}))


def test_a_pass_that_breaks_a_verified_plan_is_caught_before_the_next():
    reached = []
    with pytest.raises(PlanError, match="past its capacity"):
        rewritten(product_plan(), lambda plan: plan.with_specs({"y": Spec((1, 2))}), reached.append)
    assert not reached


def test_ponds_that_share_a_block_are_never_live_together():
    for plan, _ in trials():
        spans = lifetimes(plan)
        blocks = lay_out_in_blocks(plan)
        assert sorted(name for block in blocks for name in block.ponds) == sorted(spans)
        for block in blocks:
            assert all(plan.specs[name].nbytes <= block.spec.nbytes for name in block.ponds)
            assert all(spans[a][1] < spans[b][0] or spans[b][1] < spans[a][0] for a, b in combinations(block.ponds, 2))


class TestTraits:
    @pytest.mark.parametrize("name", [name for name, machine in MACHINES.items() if machine.rowwise])
    def test_a_rowwise_machine_gives_a_row_the_same_alone(self, name):
        tried = 0
        for case in cases(name, 12):
            whole = MACHINES[name].compute(*case.reads, **case.attributes)
            ndim = case.reads[0].ndim
            is_weight = [MACHINES[name].kind == "product" and index > 0 for index in range(len(case.reads))]
            last = [r if skip or r.ndim < ndim else r[-1:] for r, skip in zip(case.reads, is_weight, strict=True)]
            torch.testing.assert_close(
                MACHINES[name].compute(*last, **case.attributes), whole[-1:], rtol=1e-4, atol=1e-4
            )
            tried += len(whole) > 1
        assert tried

    @pytest.mark.parametrize("name", ["conv2d", "spread", "upsample", "group_norm"])
    def test_an_input_row_reaches_no_further_than_the_halo(self, name):
        halos = set()
        for case in cases(name):
            machine = MACHINES[name]
            before = machine.compute(*case.reads, **case.attributes).clone()
            halo = machine.halo(spec_of(before), *map(spec_of, case.reads), **case.attributes)
            halos.add(halo)
            if halo is not None:
                x = case.reads[0]
                x[:, 0] += 1
                spoiled = -(-(1 + halo) * before.shape[1] // x.shape[1])
                assert torch.equal(machine.compute(*case.reads, **case.attributes)[:, spoiled:], before[:, spoiled:])
        assert (halos == {None}) == (name == "group_norm")


def add_tokens(state, new, rows):
    for row, (tokens,) in by_row(rows, new):
        for page, taken in kept_states(row).items():
            state[page] = state[int(row.pages[0])] + tokens[:taken].sum(0)
    return state


class TestKindsOfState:
    """A running sum of tokens stands for a recurrent layer."""

    @pytest.fixture
    def sums(self, monkeypatch):
        update = Machine("add_tokens", add_tokens, lambda state, new, rows: state, action="update_cache")
        read = Machine("read_sum", lambda state, rows: state[rows[:, 2]], lambda s, rows: Spec((rows.shape[0], 2)))
        for machine in (update, read):
            monkeypatch.setitem(MACHINES, machine.name, machine)
        builder = Builder("demo", "text", tokens=3)
        x = builder.input("x", 1, "tokens", 2)
        keys = builder.state(builder.root.keys, "appended", 2, 1, 50, 2)
        call("update_cache", keys, x, builder.input("rows", 1, 3, dtype="int64"))
        state_rows = builder.input("state_rows", 1, 5, dtype="int64")
        state = call("add_tokens", builder.state(builder.root.sum, "recurrent", 4, 2), x, state_rows)
        plan = builder.finish(y=call("read_sum", state, state_rows))
        scheduler = Scheduler(ReferenceBackend())
        stage = scheduler.load(plan, weights_for(plan))

        def feed(states, start, *tokens):
            x = np.array(tokens, np.float32)[None, :, None].repeat(2, axis=2)
            span = [start, start + len(tokens)]
            outputs = scheduler.run(stage, x=x, rows=np.array([[0, *span]]), state_rows=np.array([[*states, *span]]))
            return outputs["y"].numpy()[0, 0]

        return feed, stage.caches

    def test_a_sequence_goes_on_from_any_state_that_was_kept(self, sums):
        feed, caches = sums
        assert feed([0, 1, 2], 0, 1, 2, 3) == 6
        assert (feed([2, 2, 2], 3, 10), feed([1, 3, 3], 2, 20)) == (16, 23)
        keys = caches.states["keys"]
        assert [part[0, 0, :, 0].tolist() for part in keys.pages.filled(keys.buffer.numpy())] == [[1, 2, 20]]
        assert (caches.states["sum"].level, keys.level) == (6, 6)

    @pytest.mark.parametrize(
        ("states", "start", "message"),
        [([1, 1, 1], 2, "dry"), ([1, 1, 1], 0, "dry"), ([1, 0, 0], 3, "overwrite"), ([1, 1, 2], 3, "overwrite")],
    )
    def test_a_state_is_never_rewound_or_spoiled_and_a_refusal_changes_nothing(self, sums, states, start, message):
        feed, caches = sums
        feed([0, 1, 1], 0, 1, 2, 3)
        with pytest.raises(PlanError, match=f"pond sum.*{message}"):
            feed(states, start, 9, 9)
        assert [cache.pages.ends for cache in caches.states.values()] == [{0: 3}, {1: 3}]


class TestWeightCache:
    def test_two_models_keep_their_own_weights_in_one_scheduler(self):
        scheduler = Scheduler(ReferenceBackend())
        plans = {0: product_plan(64), 1: product_plan(32)}
        weights = {model: weights_for(plan) for model, plan in plans.items()}

        def held(model):
            scheduler.weight_caches[model].arrange(Residency("staged"), [plans[model]])
            return scheduler.load(plans[model], weights[model], model=model).storage["weight"]

        first = {model: held(model) for model in plans}
        assert all(held(model) is first[model] for model in plans)
        assert [cache.nbytes for cache in scheduler.weight_caches.values()] == [4 * 16 * 64, 4 * 16 * 32]

    def test_other_weights_for_the_same_part_replace_those_held(self):
        scheduler = Scheduler(ReferenceBackend())
        plan = product_plan()
        first, second = (scheduler.load(plan, weights_for(plan)).storage["weight"] for _ in range(2))
        assert first is not second and scheduler.weight_caches[0].nbytes == first.nbytes
