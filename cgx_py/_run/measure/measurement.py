"""One process's measurement, over all the models that its script makes."""

import json
import weakref
from multiprocessing.util import Finalize
from pathlib import Path

import torch.distributed as dist

from ..._parallel import summary
from ..._parallel.adapter import Adapter
from ..._parallel.ddp import NewDdp, replace_hook
from ..._parallel.sharded import ShardedAdapter
from ..._torch_compat.ddp import has_python_reducer, reduced_parameters
from .clock import CACHED, COMPRESSED, WITHOUT_TRAFFIC, Clock
from .ddp import DdpTrials
from .peers import Key, Peers, describe
from .report import as_text, make_report
from .sharded import ShardedTrials


class Measurement:
    """`request` is the JSON that `cgx run --measure` has made of its command line."""

    def __init__(self, request: str) -> None:
        self._request = json.loads(request)
        self._clocks: dict[Key, Clock] = {}
        self._sharded: weakref.WeakSet[ShardedTrials] = weakref.WeakSet()
        self._owes_report = self._has_begun = False

    def clock_for(self, peers: Peers) -> Clock:
        if peers.key not in self._clocks:
            self._clocks[peers.key] = Clock(self._request["rounds"], self._end, self._clocks)
        return self._clocks[peers.key]

    def start(self, adapter: Adapter) -> bool:
        """For `take_up`."""
        if isinstance(adapter, ShardedAdapter):
            return self._start_sharded(adapter)
        assert isinstance(adapter, NewDdp)
        if has_python_reducer(ddp := adapter.model):
            summary.explain("--measure needs DDP's buckets, which the Python reducer does not have")
            return False
        self._begin()
        device = max(reduced_parameters(ddp), key=lambda each: each.requires_grad).device
        peers = Peers([ddp.process_group], device)
        replace_hook(ddp, DdpTrials(ddp, peers, self.clock_for(peers)), DdpTrials.reduce)
        return True

    def _start_sharded(self, adapter: ShardedAdapter) -> bool:
        try:
            trials = ShardedTrials(adapter, self.clock_for)
            if trials.clock.has_ended:
                return False
            adapter.reroute(trials)
        except RuntimeError as error:
            summary.explain(f"{adapter.title} is left out: {describe(error)}")
            return False
        trials.clock.has_weights |= bool(trials.gathered)
        self._begin()
        self._sharded.add(trials)
        return True

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._owes_report = dist.is_initialized() and dist.get_rank() == 0
            summary.say("measuring the first steps, which changes no result")
            clocks = self._clocks.values()
            summary.note_reason(lambda: None if any(each.has_run for each in clocks) else "")
            Finalize(None, self._end_early, exitpriority=1)

    def _end(self, clock: Clock) -> None:
        if self._owes_report and not clock.why_it_gave_up:
            self._report(clock, "")
        elif all(each.has_ended for each in self._clocks.values()):
            self._end_early()
        for trials in self._sharded:
            if trials.clock is clock:
                trials.adapter.restore()

    def _end_early(self) -> None:
        if not self._owes_report:
            return
        clock = max(self._clocks.values(), key=lambda each: each.steps)
        count = f"the job made {clock.steps} of the {clock.steps_needed()} steps to measure"
        last = WITHOUT_TRAFFIC if COMPRESSED[-1] in clock.left_out else COMPRESSED[-1]
        if last in clock.medians():
            self._report(clock, f"These figures are rough, since {clock.why_it_gave_up or count}.")
        elif clock.steps or clock.why_it_gave_up:  # or else it has not trained, or has been told
            self._owes_report = False
            reason = (
                clock.why_it_gave_up or f"{count}: let it run longer, without a hook of its own"
            )
            summary.show(f"nothing was measured, since {reason}")

    def _report(self, clock: Clock, note: str) -> None:
        self._owes_report = False
        seconds, left_out = clock.medians(), dict(clock.left_out)
        if CACHED in seconds and (clock.cache_problem or not clock.has_cached):
            del seconds[CACHED]
            left_out[CACHED] = clock.cache_problem or "the weights are sharded within one host"
        if not clock.has_weights:
            left_out.pop(CACHED, None)
        if any(each.has_run for each in self._clocks.values() if each is not clock):
            note += " Models on other sets of ranks stayed exact, and count as computing."
        cache_bytes = sum(trials.cache_bytes for trials in self._sharded if CACHED in seconds)
        rate, command = clock.bits_per_second(), self._request["command"]
        report = make_report(seconds, rate, cache_bytes, command, left_out)
        summary.show(as_text(report, clock.has_weights, note.strip(), self._request.get("start")))
        if path := self._request["json"]:
            try:
                Path(path).write_text(json.dumps(report, indent=1) + "\n")
            except OSError as error:  # which is no reason to end the job
                summary.show(f"cannot write the report to {path}: {error.strerror}")
