"""The classes that model_index.json names for a pipeline's components, which are the ones that diffusers loads."""

from jiuzhang_cli.models.config import Config

LIBRARIES = ("diffusers", "transformers")


def component_class(index: Config, component: str) -> str | None:
    """None if the index names no class. A class from the checkpoint's own code comes with its module's name."""
    entry = index.get(component, list, [None, None])
    if entry == [None, None]:
        return None
    if len(entry) != 2 or not all(isinstance(name, str) for name in entry):
        raise index.fault(f"{component} should name a library and a class")
    library, name = entry
    return str(name) if library in LIBRARIES else f"{library}.{name}"


def check_components(index: Config, **supported: tuple[str, ...]) -> None:
    """Refuses a component of any class but those given for it."""
    for component, classes in supported.items():
        if component_class(index, component) not in (None, *classes):
            raise index.unsupported(component)
