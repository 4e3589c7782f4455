"""Reading a checkpoint's scheduler config, so that each of its keys is honoured, known to be harmless, or refused.

A key either describes the noise that the model was trained on, and holds for every sampler, or it picks a variant of
the config's own scheduler class. A request that names a `sampler` replaces the class and its variant.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.models.config import Config

# The first models were published with this class, and many fine-tunes changed only the scheduler's own file.
STOCK_CLASS = "PNDMScheduler"


class SchedulerClass(NamedTuple):
    """One of diffusers' schedulers."""

    sampler: str  # ours that does the same
    variants: Mapping[str, Collection[Any]] = {}  # for each key that picks a variant, the values that we implement


class SchedulerRules(NamedTuple):
    """What is known of one kind of model's scheduler configs."""

    classes: Mapping[str, SchedulerClass]  # the first serves a config that names none
    honoured: Collection[str]
    harmless: Collection[str]
    neutral: Mapping[str, Any]  # keys that are refused at any other value, whichever the sampler


class SchedulerConfig:
    def __init__(self, source: Source, indexed_class: str | None, rules: SchedulerRules) -> None:
        """Read and check the config. `indexed_class` is from model_index.json, and wins over the file's own."""
        stored = source.config("scheduler/scheduler_config.json")
        # diffusers forgets these keys as it loads the file, so that they take the new class's defaults.
        defaulted = stored.items("_use_default_values", str, ())
        kept = {key: value for key, value in stored.values.items() if key not in defaulted}
        self.config = Config(kept, stored.origin)
        self.rules = rules
        if indexed_class in (None, STOCK_CLASS):
            self.class_name = stored.get("_class_name", str, indexed_class or next(iter(rules.classes)))
        else:
            self.class_name = str(indexed_class)
        self.config.insist(**rules.neutral)
        if self.class_name in rules.classes:  # any other class's own keys go when a `sampler` replaces it
            variants = {key for known in rules.classes.values() for key in known.variants}
            self.config.refuse_unknown({*rules.honoured, *variants}, rules.harmless, rules.neutral)

    def default_sampler(self) -> str:
        """Name the sampler that the config asks for, and refuse one that we lack."""
        known = self.rules.classes.get(self.class_name)
        if known is None:
            raise self._lacking(f"the scheduler {self.class_name}")
        for key, implemented in known.variants.items():
            if key in self.config and self.config.values[key] not in implemented:
                raise self._lacking(f"{self.class_name} with {key} = {self.config.values[key]!r:.40}")
        return known.sampler

    def _lacking(self, what: str) -> ModelError:
        example = next(iter(self.rules.classes.values())).sampler
        return self.config.fault(f"{what} is not supported. To use another, name it, as in `sampler={example}`")
