"""Each of the five laws, shown by a plan that breaks it or by the property itself."""

import json
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jiuzhang_cli.backends.cpu.backend import CpuBackend
from jiuzhang_cli.backends.reference.backend import ReferenceBackend
from jiuzhang_cli.checkpoints.weights import RandomWeights, manifest
from jiuzhang_cli.engine.buffers import Buffer, spec_of
from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.memory import lay_out, shared_bytes
from jiuzhang_cli.engine.plan import Plan, PlanError
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.engine.verifier import verify
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.decoder import Decoder
from jiuzhang_cli.models.layers import linear, silu
from jiuzhang_cli.models.text import Sizes
from tests.helpers.cases import CASES, cases

BACKENDS = [ReferenceBackend(), CpuBackend(2, print)]
SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = Decoder.read(Config(SMALL | {"num_key_value_heads": 2}, "test"))


def perceptron(width=768):
    plan = Builder("demo", "unet", tokens=4)
    x = plan.input("x", 1, "tokens", width)
    return plan.finish(y=linear(plan.root.down, silu(linear(plan.root.up, x, 8)), 2))


def with_step(plan, index, **changes):
    return replace(plan, steps=tuple(s._replace(**changes) if i == index else s for i, s in enumerate(plan.steps)))


def loaded(plan, backend=BACKENDS[0], **options):
    events = []
    scheduler = Scheduler(backend, events.append, **options)
    return scheduler, scheduler.load(plan, RandomWeights(plan.domain, manifest([plan]))), events


def decode(scheduler, stage, *rows):
    """Each row is a page, a start and an end. It gives the logits after each row."""
    positions = torch.tensor([[position for *_, start, end in rows for position in range(start, end)]])
    wanted = torch.tensor([end - start for *_, start, end in rows]).cumsum(0) - 1
    inputs = {"ids": positions % 50, "positions": positions[..., None], "wanted": wanted, "rows": torch.tensor(rows)}
    return scheduler.run(stage, **inputs)["logits"].torch()[0].clone()


class TestPondIsolation:
    @pytest.mark.parametrize(("pond", "role"), [("up.weight", "weight"), ("x", "input")])
    def test_a_weight_or_input_cannot_be_written(self, pond, role):
        with pytest.raises(PlanError, match=f"may not write the {role} pond {pond}"):
            verify(with_step(perceptron(), 1, write=pond))

    def test_only_update_cache_writes_a_cache(self):
        with pytest.raises(PlanError, match="may not write the cache pond"):
            verify(with_step(DECODER.plan(Sizes(2, 4)), 2, write="model.layers.0.self_attn.key_cache"))

    def test_a_weight_stays_in_its_domain(self):
        plan = perceptron()
        with pytest.raises(PlanError, match="belongs to domain unet, not to vae"):
            verify(replace(plan, domain="vae"))
        with pytest.raises(PlanError, match="cannot be bound from text"):
            Scheduler(ReferenceBackend()).load(plan, RandomWeights("text", manifest([plan])))

    def test_a_wide_embedding_cannot_feed_a_narrow_port(self):
        plan = Builder("demo", "unet")
        with pytest.raises(PlanError, match="4096-wide input cannot feed a 768-wide port"):
            call("linear", plan.input("text", 1, 77, 4096), plan.root.to_k.weight(320, 768))
        scheduler, stage, _ = loaded(perceptron())
        with pytest.raises(PlanError, match=r"x takes float32 \[1, tokens, 768\], not float32 \[1, 1, 4096\]"):
            scheduler.run(stage, x=torch.zeros(1, 1, 4096))

    @given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 90), st.integers(0, 99)), min_size=1, max_size=25))
    def test_live_ponds_never_share_memory(self, moves):
        builder = Builder("demo", "text")
        values = [builder.input("x", 1, 5)]
        for index, (first, width, second) in enumerate(moves):
            joined = call("concat", values[first % len(values)], values[second % len(values)], axis=1)
            values.append(linear(builder.root[index], joined, width))
        plan = builder.finish(y=values[-1])
        offsets = lay_out(plan).offsets
        for now in range(len(plan.steps)):
            born = {"x", *(step.write for step in plan.steps[: now + 1])}
            wanted = {"x", "y", plan.steps[now].write, *(name for step in plan.steps[now:] for name in step.reads)}
            spans = [(offsets[name], offsets[name] + plan.pond[name].spec.nbytes) for name in born & wanted]
            assert all(a[1] <= b[0] or b[1] <= a[0] for a, b in combinations(spans, 2))

    def test_scratch_does_not_grow_with_depth(self):
        assert (
            lay_out(replace(DECODER, layers=20).plan(Sizes(8, 8))).nbytes
            <= 1.5 * lay_out(DECODER.plan(Sizes(8, 8))).nbytes
        )


class TestExplicitLogistics:
    @pytest.mark.parametrize("backend", BACKENDS)
    def test_a_plan_round_trips_through_json_and_still_runs(self, backend):
        plan = backend.lower(DECODER.plan(Sizes(3, 8)))
        copy = Plan.from_json(plan.to_json())
        assert copy == plan
        first, second = (decode(*loaded(p)[:2], [0, 0, 3]) for p in (plan, copy))
        assert torch.equal(first, second)
        assert {step["action"] for step in json.loads(plan.to_json())["steps"]} == {"compute", "copy", "update_cache"}

    def test_steps_are_frozen(self):
        with pytest.raises(AttributeError):
            perceptron().steps[0].write = "x"

    @pytest.mark.parametrize("smuggled", [lambda: 0, torch.zeros(1), torch.nn.ReLU(), [1], (1, {})])
    def test_nothing_but_plain_data_rides_in_a_step(self, smuggled):
        with pytest.raises(PlanError, match="not plain data"):
            verify(with_step(perceptron(), 1, attributes=(("extra", smuggled),)))

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"reads": ("elsewhere",)}, "undeclared pond elsewhere"),
            ({"machine": "whole_unet"}, "no registered machine"),
            ({"action": "copy"}, "is marked copy"),
            ({"write": "up"}, "a second time"),
        ],
    )
    def test_a_step_names_what_exists(self, changes, message):
        with pytest.raises(PlanError, match=message):
            verify(with_step(perceptron(), 1, **changes))


class TestWaterLevel:
    @pytest.mark.parametrize("name", sorted(MACHINES))
    def test_rules_agree_with_real_outputs(self, name):
        for case in cases(name):
            specs = [spec_of(tensor) for tensor in case.reads]
            assert MACHINES[name].rule(*specs, **case.attributes) == spec_of(
                MACHINES[name].compute(*case.reads, **case.attributes)
            )

    def test_reading_a_dry_pond_is_refused(self):
        plan = perceptron()
        with pytest.raises(PlanError, match=r"step up.silu \(silu\) reads the dry pond up\."):
            verify(replace(plan, steps=plan.steps[1:]))
        scheduler, stage, events = loaded(plan)
        for inputs in ({}, {"x": torch.zeros(1, 0, 768)}):
            with pytest.raises(PlanError, match="step up .* reads the dry pond x"):
                scheduler.run(stage, **inputs)
        assert not events

    def test_passing_a_capacity_is_refused_before_any_compute(self):
        scheduler, stage, events = loaded(perceptron())
        with pytest.raises(PlanError, match="step up .* pond x at level 3840, past its capacity of 3072"):
            scheduler.run(stage, x=torch.zeros(1, 5, 768))
        assert not events

    @pytest.mark.parametrize("backend", BACKENDS)
    @pytest.mark.parametrize(
        ("rows", "message"),
        [([[0, 63, 65]], "capacity"), ([[2, 0, 2]], "capacity"), ([[-1, 0, 2]], "capacity"), ([[0, 2, 4]], "dry")]
        + [([[0, -1, 1]], "its rows have"), ([[0, 0, 2], [1, 0, 0]], "its rows have")]
        + [([[1, 0, 2], [1, 0, 2]], "two rows")],
    )
    def test_cache_rows_are_checked_before_any_compute(self, backend, rows, message):
        scheduler, stage, events = loaded(DECODER.plan(Sizes(4, 4, rows=2, logit_tokens=2, pages=2)), backend)
        with pytest.raises(PlanError, match=f"step model.layers.0.self_attn.key_cache.*{message}"):
            decode(scheduler, stage, *rows)
        assert not events

    @pytest.mark.parametrize("dry", [False, True])
    def test_a_cache_level_is_the_sum_of_its_rows(self, dry):
        scheduler, stage, events = loaded(DECODER.plan(Sizes(4, 9, rows=2, logit_tokens=2, pages=2)), dry=dry)
        for rows in [[[1, 0, 4]], [[0, 0, 2]], [[0, 2, 3], [1, 4, 5]], [[1, 0, 1]]]:
            decode(scheduler, stage, *rows)
        levels = [event.level for event in events if event.step.write == "model.layers.1.self_attn.value_cache"]
        assert levels == [8 * positions for positions in (4, 6, 8, 4)]

    def test_a_plan_is_sized_from_a_config_alone(self):
        sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
        sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
        plans = [Decoder.read(Config(sizes, "test")).plan(Sizes(32, 128))]
        assert shared_bytes(plans, "weight") == 2 * 8_030_261_248  # Llama 3 8B's published parameter count
        assert shared_bytes(plans, "cache") == 32 * 2 * 8 * 128 * 128 * 4


class TestStatelessMachines:
    def test_every_machine_has_cases(self):
        assert set(CASES) == set(MACHINES)

    @pytest.mark.parametrize("name", sorted(name for name in MACHINES if MACHINES[name].action != "update_cache"))
    def test_same_inputs_same_outputs_inputs_untouched(self, name):
        for case in cases(name, 8):
            before = [Buffer.of(read).owner.tobytes() for read in case.reads]
            first, second = (MACHINES[name].compute(*case.reads, **case.attributes).clone() for _ in range(2))
            assert torch.equal(first, second)
            assert [Buffer.of(read).owner.tobytes() for read in case.reads] == before


class TestMatrixDriven:
    @pytest.mark.parametrize("backend", BACKENDS)
    def test_an_architecture_that_the_engine_never_met_runs(self, backend):
        plan = perceptron(5)
        weights, x = RandomWeights("unet", manifest([plan])), torch.randn(1, 3, 5)
        scheduler = Scheduler(backend)
        up, down = (weights.buffer(f"{name}.weight").torch() for name in ("up", "down"))
        expected = torch.nn.functional.silu(x @ up.T) @ down.T
        torch.testing.assert_close(scheduler.run(scheduler.load(plan, weights), x=x)["y"].torch(), expected)

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_ragged_rows_decode_as_they_do_alone(self, backend):
        scheduler, stage, _ = loaded(DECODER.plan(Sizes(5, 9, rows=2, logit_tokens=2, pages=2)), backend)
        decode(scheduler, stage, [0, 0, 5]), decode(scheduler, stage, [1, 0, 2])
        alone = torch.cat([decode(scheduler, stage, row) for row in ([1, 2, 5], [0, 5, 6])])
        torch.testing.assert_close(decode(scheduler, stage, [1, 2, 5], [0, 5, 6]), alone)

    def test_hoisted_steps_rerun_whenever_a_steady_input_changes(self):
        builder = Builder("demo", "unet")
        keys = silu(linear(builder.root.to_k, builder.input("context", 1, 4, steady=True), 4))
        plan = builder.finish(y=silu(silu(silu(builder.input("x", 1, 4)) * keys)))
        (reference, plain, _), (scheduler, stage, events) = loaded(plan), loaded(plan, BACKENDS[1])
        context = torch.randn(1, 4)
        for change in (lambda: context, lambda: context, lambda: context.add_(1), lambda: context + 1):
            inputs = {"context": change(), "x": torch.randn(1, 4)}
            torch.testing.assert_close(
                scheduler.run(stage, **inputs)["y"].torch(), reference.run(plain, **inputs)["y"].torch()
            )
        assert [event.iteration for event in events if event.step.write == "to_k"] == [0, 2, 3]
        with pytest.raises(PlanError, match="changes from run to run"):
            verify(replace(stage.plan, prologue=3))

    def test_the_backends_traces_line_up(self):
        traces = []
        for backend in BACKENDS:
            seen, plan = {}, DECODER.plan(Sizes(3, 3))
            scheduler = Scheduler(
                backend, lambda e, seen=seen: seen.update({e.step.write: e.buffers[e.step.write].torch().clone()})
            )
            stage = scheduler.load(plan, RandomWeights("text", manifest([plan])))
            decode(scheduler, stage, [0, 0, 3])
            traces.append(seen)
        reference, tuned = traces
        assert {name for step in stage.plan.steps for name in step.replaces or [step.write]} == set(reference)
        assert len(tuned) < len(reference) and "model.layers.1.mlp.down_proj.add" in tuned
        torch.testing.assert_close(tuned, {name: reference[name] for name in tuned}, rtol=1e-4, atol=1e-5)
