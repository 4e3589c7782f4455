"""Running `jz trace` against a reference, and reading what it writes."""

import json

from safetensors import safe_open

from jiuzhang_cli.inspection import child

IDS = [5, 9, 7, 7, 8, 20, 31, 100]
PROMPT = ["--ids", ",".join(map(str, IDS))]


class ReferenceHere(child.Child):
    """Stands in for the reference's own process, which spares the seconds that importing its library takes."""

    def __init__(self, label, stack, environment, needs):
        import torch

        self.label = label
        stack.callback(torch.set_num_threads, torch.get_num_threads())

    def _request(self, action, *arguments):
        kind, value = child.outcome(self.label, action, arguments)
        if kind == "error":
            raise value
        return value


def report(outcome, code):
    assert outcome.code == code, outcome.stderr + outcome.stdout.decode()[-900:]
    return json.loads(outcome.stdout)


def assert_agrees(jz, library, *command):
    found = report(jz("trace", "--against", library, "--json", *command), 0)
    assert found["first_difference"] is None and 0 < found["largest_error"] < 5e-4
    assert found["compared"] > sum(found["left_out"].values())
    assert found["left_out"]["no_such_name"] == 0
    return found


def labels(file):
    with safe_open(file, "numpy") as opened:
        return {name: json.loads(value) for name, value in opened.metadata().items()}
