"""Giving pictures to transformers' Qwen, for `--against`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from jiuzhang_cli.multimodal.pixels import on_white


def picture_inputs(
    model: Any, folder: Path, originals: Sequence[Image.Image], runs: Sequence[list[int]]
) -> Iterator[dict[str, Any]]:
    """Yield what goes with the ids of each run: their positions and any pictures, both as transformers makes them."""
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    pictures = processor([on_white(picture) for picture in originals], return_tensors="pt")
    grids = pictures.image_grid_thw
    patches = pictures.pixel_values.split(grids.prod(1).tolist())
    ids = torch.tensor([list(chain(*runs))])
    is_picture = ids == model.config.image_token_id
    # The answer may spell the placeholder too.
    is_picture &= is_picture.cumsum(1) <= len(pictures.pixel_values) // processor.merge_size**2
    positions, _ = model.model.get_rope_index(ids, mm_token_type_ids=is_picture.int(), image_grid_thw=grids)
    firsts = (is_picture & ~is_picture.roll(1))[0].nonzero().flatten().tolist()

    for start, end in pairwise([0, *accumulate(map(len, runs))]):
        inputs = {"position_ids": positions[..., start:end]}
        if own := [number for number, first in enumerate(firsts) if start <= first < end]:
            # The tower runs before the decoder and not inside it, since a log has one part's run at a time.
            pixels = torch.cat([patches[number] for number in own])
            features = model.model.get_image_features(pixels, grids[own], return_dict=True)
            inputs["mm_encoder_outputs"] = {"image": features}
        yield inputs
