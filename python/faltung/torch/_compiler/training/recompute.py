"""Has the backward pass compute a large result again, where that costs little but its write."""

import math

from torch.fx import Node

from faltung.torch._compiler.nodes import example_bytes, is_taken, shape_of
from faltung.torch._compiler.training.editor import Editor, operands_of, results_of, task_of
from faltung.torch._compiler.training.operator import TASK

# With more, the multiplies take longer than the write.
_MOST_TERMS = 64
_LEAST_WIDENING = 4
# Of all that is saved. A smaller result does not move the peak enough to pay for its pass.
_LEAST_SHARE = 0.04
_LEAST_BYTES = 32 << 20


def _is_cheap(node: Node, y: Node, saved: set[Node]) -> bool:
    """A pointwise layer on a narrow image that is saved as it is."""
    task, operands = task_of(node), operands_of(node)
    if task.kind != "forward" or not {"x", "w", "bias"}.issuperset(operands):
        return False
    x, (_, terms, *taps) = operands["x"], shape_of(operands["w"])
    is_narrow = terms <= _MOST_TERMS and _LEAST_WIDENING * example_bytes(x) <= example_bytes(y)
    return x in saved and math.prod(taps) == 1 and not task.geometry.transposed and is_narrow


def recompute_wide_results(editor: Editor) -> None:
    backward = editor.backward_nodes()
    read = {one for node in backward if node.target is TASK for one in node.all_input_nodes}
    saved = set(filter(is_taken, read - backward))
    least_bytes = max(_LEAST_BYTES, _LEAST_SHARE * sum(map(example_bytes, saved)))
    for node in editor.tasks():
        y = results_of(node).get(0)
        if y is None or y not in saved or example_bytes(y) < least_bytes:
            continue
        # The users of checkpointing have said what to save.
        if "recompute" in node.meta or not _is_cheap(node, y, saved):
            continue
        users = sorted(one for one in y.users if one in backward and one.op != "output")
        with editor.at(users[0]):
            task = task_of(node)._replace(results=("y",), groups=0)
            again = editor.task(task, operands_of(node), node.args[1])["y"]
        editor.recomputed.add(again.args[0])
        for user in users:
            user.replace_input_with(y, again)
