"""when="step": forwards only count, and the library's own rules run on each step's totals."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._config import logger, read_one
from ..._torch_compat.autograd import eager, in_backward, unrecorded
from .. import codes
from ..statistics import Totals, usable
from ..synced_module import AccumulatingModule
from . import layers, sharded

USE_FORWARD = 'use sync_codebooks(model, when="forward")'


class Communicating(layers.Communicating):
    def _cgx_seed(self, device: torch.device) -> int:
        sync_state = self._cgx
        if not in_backward():
            sync_state.note_forward()
        seed = read_one("seed")
        steps = sync_state.sync_group.steps if sync_state.sync_group else 0
        return random.Random(f"{seed} {sync_state.number} {steps}").getrandbits(63)

    def _cgx_mean(self, local: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        return local


class Residual(Communicating):
    """`ResidualVQ`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.shared_codebook:
            return super().forward(*args, **kwargs)
        return self._cgx_forward_shared(*args, **kwargs)

    @eager
    def _cgx_forward_shared(self, *args: Any, **kwargs: Any) -> Any:
        with self.layers[0]._codebook._cgx_as_stack():
            return super().forward(*args, **kwargs)


class Codebook(layers.Codebook, AccumulatingModule):
    """Its part of the all-reduce has three more sums: the forwards of a residual stack that shares
    it, their layers, and the ranks on which the program has written to it. With
    `dead_code_distance_ratio`, each code's distortion comes before those."""

    @eager
    def init_embed_(self, data: Tensor, mask: Tensor | None = None) -> None:
        self._cgx.begin_forward()
        if self._cgx_initialized():
            return
        if self.training and not in_backward():
            self._cgx.note_forward()
        data = data.detach()
        fitted = self._cgx.provisional_codes(
            data, usable(data, mask), self.training, self.kmeans_iters, self.use_cosine_sim
        )
        if fitted is not None:
            self.embed.data.copy_(fitted)
            self._cgx.provisional = fitted

    @eager
    def update_codebook(
        self, flatten: Tensor, embed_onehot: Tensor, mask: Tensor | None = None, **options: Any
    ) -> None:
        for name, given in (
            ("ema_update_weight", options.get("ema_update_weight") is not None),
            ("accum_ema_update", options.get("accum_ema_update")),
            ("ema_update", options.get("ema_update") not in (None, self.ema_update)),
        ):
            if given and not self._cgx.is_found:
                raise ValueError(f"a forward's {name} cannot wait for the step: {USE_FORWARD}")
            if given:  # which shows only now that the layer needs when="forward"
                if self._cgx.sync_group:
                    self._cgx.sync_group._finish()
                self._cgx_adapt("forward", is_found=True)
                self.init_embed_(flatten, mask)
                self.update_codebook(flatten, embed_onehot, mask, **options)
                return
        if in_backward() or not (self.ema_update or self.has_dead_code_replacement):
            return
        with unrecorded(), torch.autocast(flatten.device.type, enabled=False):
            vectors = flatten.detach()
            counted = vectors, embed_onehot.detach().argmax(-1), usable(vectors, mask)
            if self._cgx.stack is None:
                self._cgx_count([counted])
            else:
                self._cgx.stack.append(counted)

    def update_ema(self) -> None:
        if self._cgx.stack is None:
            super().update_ema()  # type: ignore[misc]

    def expire_codes_(self, *args: Any, **kwargs: Any) -> None:
        if self._cgx.stack is None and not self._cgx.is_found:
            raise ValueError(
                "expire_codes_() would take new codes from this rank alone, and each step expires "
                f"codes already: drop the call, or {USE_FORWARD}"
            )

    @property
    def replace_sample_fn(self) -> Any:
        return lambda samples, count: samples[:, :count]

    @contextlib.contextmanager
    def _cgx_as_stack(self) -> Iterator[None]:
        stack = self._cgx.stack = []
        try:
            yield
        finally:
            self._cgx.stack = None
        if stack:
            self._cgx_count(stack)

    @unrecorded()
    def _cgx_count(self, stack: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        """The library decays the averages once per layer that shares them. Weighing the layers so,
        and decaying by their number at once, comes to the same."""
        sync_state = self._cgx
        if not self._cgx_initialized():
            return  # these indices are for provisional codes
        sync_state.note_forward()
        weights = [self.decay**later for later in reversed(range(len(stack)))]
        for (vectors, indices, valid), weight in zip(stack, weights, strict=True):
            sync_state.statistics.add(vectors, indices, valid, weight / sum(weights))
            sync_state.statistics.offer(vectors, valid, self._cgx_samples())
            if self._cgx_distortions():
                chosen = self.embed.detach().take_along_dim(indices[..., None], 1)
                squares = (vectors - chosen).square().sum(-1).where(valid, 0)
                sums = sync_state.distortion
                sums = torch.zeros_like(self.cluster_size) if sums is None else sums
                sync_state.distortion = sums.scatter_add(
                    1, indices, squares * weight / sum(weights)
                )
        sync_state.depths.append(len(stack))

    def _cgx_distortions(self) -> int:
        return self.cluster_size.numel() if hasattr(self, "codebook_distortion") else 0

    def _cgx_fingerprint(self) -> Tensor:
        """A write through `.data` leaves no other trace."""
        return torch.stack([each.float().sum() for each in self.buffers(recurse=False)])

    def _cgx_initialized(self) -> bool:
        return self._cgx.is_set(self.initted)

    def _cgx_samples(self) -> int:
        if not self._cgx_initialized():
            return codes.pool_size(self.codebook_size)
        replaces = self.has_dead_code_replacement
        return codes.replacements_per_step(self.codebook_size) if replaces else 0

    def _cgx_writes_parameters(self) -> bool:
        return isinstance(self.embed, torch.nn.Parameter) and self._cgx_samples() > 0

    def _cgx_length(self) -> int:
        return super()._cgx_length() + self._cgx_distortions() + 3

    def _cgx_split(self, part: Tensor) -> Sequence[Tensor]:
        return part.tensor_split([-self._cgx_distortions() - 3, -3])

    def _cgx_write(self, part: Tensor, rank: int, world: int) -> None:
        (table, distortion, rest), sync_state = self._cgx_split(part), self._cgx
        super()._cgx_write(table, rank, world)
        if sync_state.distortion is not None:
            distortion.copy_(sync_state.distortion.flatten())
        rest[0], rest[1], rest[2] = len(sync_state.depths), sum(sync_state.depths), 1
        if (known := sync_state.fingerprint) is not None:
            rest[2] = (known.to(part.device) != self._cgx_fingerprint().to(part.device)).any()

    def _cgx_read(self, part: Tensor) -> None:
        table, distortion, rest = self._cgx_split(part)
        totals, (forwards, depth, writers) = self._cgx.statistics.read(table), rest.tolist()
        if not self._cgx_initialized():
            with sharded.gathered(self):
                self._cgx_initialize(totals)
        elif totals.counts.any():
            decay = self.decay ** (depth / forwards)
            if len(distortion):
                self.codebook_distortion.lerp_(distortion.view_as(self.cluster_size), 1 - decay)
            with sharded.gathered(self):
                self._cgx_average(totals.counts, totals.sums, decay)
                self._cgx_expire(totals)
        self._cgx.fingerprint = self._cgx_fingerprint()
        if writers and self._cgx.sync_group:  # DDP's broadcast would have evened that out
            self._cgx.sync_group._aligned.discard("step")

    def _cgx_initialize(self, totals: Totals) -> None:
        found = int(totals.weights.count_nonzero(1).min())
        if found == 0:
            return
        if found < self.codebook_size:
            logger.warning(
                "k-means got %d vectors for %d codes, so some start out equal",
                found,
                self.codebook_size,
            )
        options = self.codebook_size, self.kmeans_iters, self.use_cosine_sim
        means, counts = codes.kmeans_by_head(totals, found, *options)
        names = {"kmeans": lambda *args, **kwargs: (means, counts), "logger": _Quiet()}
        self._cgx_call("init_embed_", names, totals.samples[:, :found])
        if self.ema_update or self.has_dead_code_replacement:
            self._cgx_average(counts, means * counts[..., None], self.decay)
            self._cgx_expire(totals)

    def _cgx_average(self, counts: Tensor, sums: Tensor, decay: float) -> None:
        self.cluster_size.lerp_(counts, 1 - decay)
        self.embed_avg.lerp_(sums, 1 - decay)
        if self.ema_update:
            self.update_ema()

    def _cgx_expire(self, totals: Totals) -> None:
        # A joined rank may be in evaluation mode, where the library would skip this.
        training, self.training = self.training, True
        try:
            real = totals.weights > 0
            self._cgx_library_class.expire_codes_(self, totals.samples, seq_mask=real)
        finally:
            self.training = training

    def replace(self, batch_samples: Tensor, batch_mask: Tensor, seq_mask: Tensor) -> None:
        turn = codes.replacement_ranks(batch_mask, self.cluster_size)
        served = batch_mask & (turn < seq_mask.sum(1, keepdim=True))
        self._cgx_replace({}, batch_samples, served, seq_mask)


class _Quiet:
    def warning(self, *args: object) -> None:
        pass
