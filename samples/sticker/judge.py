"""Mark pictures against their scenes. A choice is right if no other choice has a nearer ideal picture.

`given` holds the pictures that came with the prompt.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from colours import BACKGROUNDS
from features import COLOUR_CHOICES
from pictures import figure_sprite, on_background, on_grey, picture
from scenes import COUNT_LAYOUTS, PAIR_LAYOUTS, Figure, Placement, Scene
from subjects import subjects
from torch import Tensor

LEAST_OVERLAP = 0.85
# On a background, a pixel belongs to a shape if one of its colours is this far from it, on a scale of 0 to 1.
LEAST_CONTRAST = 0.15


def nearest(made: Tensor, ideals: Tensor) -> Tensor:
    """Return the number of the nearest ideal picture, for each picture in `made`."""
    return torch.cdist(on_grey(made).flatten(1), on_grey(ideals).flatten(1)).argmin(1)


def cropped(made: Tensor, place: Placement) -> Tensor:
    return made[:, place.top : place.top + place.size, place.left : place.left + place.size]


def ideal_sprites(figures: list[Figure], size: int, background: str | None, given: Sequence[Tensor] = ()) -> Tensor:
    return torch.stack([on_background(figure_sprite(figure, size, given), background) for figure in figures])


def subjects_right(pictures: Tensor, scenes: list[Scene]) -> list[bool]:
    """Tell, for each picture, whether every sprite is nearest to its own subject among all in that colour."""
    # Sprites that share a size, a colour and a background share their ideals, which are slow to make.
    groups = defaultdict(list)
    for row, scene in enumerate(scenes):
        for place in scene.placements():
            groups[place.size, place.figure.colour, scene.background].append((row, place))
    right = [True] * len(scenes)
    for (size, colour, background), members in groups.items():
        ideals = ideal_sprites([Figure(n, colour) for n in range(len(subjects()))], size, background)
        crops = torch.stack([cropped(pictures[row], place) for row, place in members])
        for (row, place), found in zip(members, nearest(crops, ideals).tolist(), strict=True):
            right[row] &= found == place.figure.subject
    return right


def colours_right(made: Tensor, scene: Scene, given: Sequence[Tensor] = ()) -> bool:
    """Tell whether every sprite is nearest to its colour, among the eleven tints and the subject's own."""
    for place in scene.placements():
        figures = [Figure(place.figure.subject, colour) for colour in COLOUR_CHOICES]
        found = nearest(cropped(made, place)[None], ideal_sprites(figures, place.size, scene.background, given))
        if figures[int(found)] != place.figure:
            return False
    return True


def is_nearest(made: Tensor, scene: Scene, rivals: list[Scene], given: Sequence[Tensor]) -> bool:
    ideals = torch.stack([picture(rival.placements(), rival.background, given) for rival in rivals])
    return rivals[int(nearest(made[None], ideals))] == scene


def layout_right(made: Tensor, scene: Scene, given: Sequence[Tensor] = ()) -> bool:
    """Tell whether the count or the arrangement is right, among every way to lay out the same figures."""
    rivals = [Scene(layout, (figure,), scene.background) for layout in COUNT_LAYOUTS for figure in scene.figures]
    if scene.layout in PAIR_LAYOUTS:
        rivals += [replace(scene, layout=layout) for layout in PAIR_LAYOUTS]
        rivals.append(Scene("beside", scene.figures[::-1], scene.background))
    else:
        rivals.append(Scene("above", scene.figures * 2, scene.background))
    return is_nearest(made, scene, rivals, given)


def background_right(made: Tensor, scene: Scene, given: Sequence[Tensor] = ()) -> bool:
    return is_nearest(made, scene, [replace(scene, background=colour) for colour in COLOUR_CHOICES], given)


def silhouette(image: Tensor, background: str | None) -> Tensor:
    if background is None:
        return image[3] > 0
    return ((image[:3] + 1) / 2 - torch.tensor(BACKGROUNDS[background])[:, None, None]).abs().amax(0) > LEAST_CONTRAST


def shape_right(made: Tensor, scene: Scene, given: Sequence[Tensor] = ()) -> bool:
    """Tell whether the picture's silhouette matches the ideal one, by intersection over union."""
    wanted = silhouette(picture(scene.placements(), scene.background, given), scene.background)
    drawn = silhouette(made, scene.background)
    return bool((drawn & wanted).sum() >= LEAST_OVERLAP * (drawn | wanted).sum())
