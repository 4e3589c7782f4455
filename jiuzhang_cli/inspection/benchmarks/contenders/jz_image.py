"""Our picture loop, timed as a whole, by stage and by step."""

from dataclasses import replace
from itertools import pairwise
from time import perf_counter

import numpy as np

from jiuzhang_cli.errors import Note
from jiuzhang_cli.families.registry import PIPELINES
from jiuzhang_cli.images.model import pipeline_name
from jiuzhang_cli.inspection.benchmarks.agreement import keep_picture
from jiuzhang_cli.inspection.benchmarks.contenders import ours
from jiuzhang_cli.inspection.benchmarks.contenders.contender import Contender, WorkCounter
from jiuzhang_cli.inspection.benchmarks.lineups import UNCACHED
from jiuzhang_cli.inspection.benchmarks.results import OURS, Figures
from jiuzhang_cli.inspection.benchmarks.workload import WARM_UP_STEPS, Workload

SEED = 0


class Picture(Contender):
    label = OURS
    no_prefix_cache = False

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        self.request = replace(workload.image_request(), no_prefix_cache=self.no_prefix_cache)
        model = ours.open_model(workload, note)
        self.pictures = model.pictures
        self.device = model.session.device
        settings = self.pictures.prepare(self.request).settings

        arithmetic = model.session.arithmetic
        has_peer = PIPELINES[pipeline_name(model.source)].oracle
        index = model.source.find("model_index.json") if has_peer else None
        self.workload = ours.settled(
            workload,
            self.device,
            folder=str(index.parent) if index else "",
            arithmetic=arithmetic.get("unet") or arithmetic.get("transformer") or arithmetic["text"],
            size=settings.size,
            peer_steps=settings.steps,
            guidance=settings.guidance,
        )
        self.conditions = {"device": self.device.description, "steps": settings.steps, "guidance": settings.guidance}

        counter = WorkCounter()
        ours.open_counted(workload, counter).pictures.prepare(self.request).picture(SEED)
        self.work = {"step": counter.of("denoise", settings.steps), "vae": counter.of("vae_decode")}

    def warm_up(self) -> None:
        self.pictures.prepare(replace(self.request, steps=WARM_UP_STEPS)).picture(SEED)

    def measure(self) -> Figures:
        step_ends = []

        def mark_step() -> None:
            self.device.synchronize()
            step_ends.append(perf_counter())

        self.pictures.forget_request()
        start = perf_counter()
        drawing = self.pictures.prepare(self.request)
        picture = drawing.picture(SEED, mark_step)
        seconds = {"picture": perf_counter() - start}
        keep_picture(self.workload, self.label, np.array(picture))

        timings = drawing.timings
        seconds |= {stage: taken for stage, taken in timings.items() if stage != "load"}
        seconds["prefix and denoise"] = timings.get("prefix", 0) + timings["denoise"]
        figures = {name: [1000 * taken] for name, taken in seconds.items()}
        first_step_start = step_ends[-1] - timings["denoise"]
        figures["step"] = [1000 * (end - begin) for begin, end in pairwise([first_step_start, *step_ends])]
        return figures


class UncachedPicture(Picture):
    label = UNCACHED
    no_prefix_cache = True
