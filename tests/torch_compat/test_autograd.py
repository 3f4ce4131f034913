"""What `_torch_compat/autograd.py` relies on, tried against the installed torch."""

import torch

from cgx_py._torch_compat import autograd as compat
from tests.support.trials import tries


@tries("eager")
def test_hiding_from_the_compiler():
    seen = []

    def note():
        seen.append(torch.compiler.is_compiling())

    hidden = compat.eager(note)
    torch.compile(lambda x: (note(), hidden(), x + 1), backend="eager")(torch.ones(1))
    assert seen == [True, False]


@tries("unrecorded")
def test_hiding_from_dispatch_modes():
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        x @ x
        with compat.unrecorded():
            x @ x
    assert counter.get_total_flops() == 16


@tries("backward_id", "in_backward", "after_backward")
def test_the_running_backward_pass():
    events, ids = [], []

    def first_hook(grad):
        assert compat.in_backward()
        ids.append(compat.backward_id())
        compat.after_backward(lambda: events.append("end"))

    for _ in range(2):
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda grad: events.append("last hook"))
        (y := 2 * x).register_hook(first_hook)
        y.backward()
    compat.after_backward(lambda: events.append("now"))
    assert events == ["last hook", "end"] * 2 + ["now"]
    assert ids[0] != ids[1] and compat.backward_id() == -1 and not compat.in_backward()


@tries("backward_passes_so_far")
def test_counting_backward_passes():
    before = compat.backward_passes_so_far()
    torch.ones(1, requires_grad=True).exp().backward()
    with torch.no_grad():
        assert compat.backward_passes_so_far() == before + 2


@tries("mark_of_passes")
def test_telling_whether_a_pass_has_run():
    weight, before = torch.ones(1, requires_grad=True), compat.mark_of_passes()
    with torch.no_grad():
        weight.mul_(2)
    assert compat.mark_of_passes() == before
    weight.exp()
    assert compat.mark_of_passes() != before
