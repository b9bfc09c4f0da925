"""The stages for a transform that reads no features, such as one that attaches labels.

It then runs right after the sampler, in the same job, and only its changes come back. Whether a
transform is of that kind is learned from its first batches, which take the long way. Should it
reach for a feature later, that batch and all after it take the long way again.
"""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from torch_geometric.data import Data, HeteroData

from steadyloader._compat.pyg import Fields, build
from steadyloader._engine.stages import OutdatedPlanError, ShortcutFailedError
from steadyloader._features import tracking
from steadyloader._features.assemble import Assembler, Labels
from steadyloader._features.tracking import FeatureNeeded, Kin, Patch, TrackedBatch
from steadyloader._loaders.config import Verdict
from steadyloader._loaders.steps import Gather, Gathered, Transform
from steadyloader._samplers.kernel_step import Sampled
from steadyloader._samplers.protocol import SamplerInput
from steadyloader._worker.context import BatchContext, StageFunction, run_in_turn

# The long way


class _Offered(NamedTuple):
    fields: Fields
    is_trial: bool


class _Tried(NamedTuple):
    result: object
    is_clean: bool | None  # None if that is not known


@dataclass(frozen=True)
class Offer:
    gather: Gather
    verdict: Verdict

    def __call__(self, sampled: Sampled, context: BatchContext) -> _Offered:
        return _Offered(self.gather(sampled, context).fields, not self.verdict.needs_features)


@dataclass(frozen=True)
class Try:
    outline: Assembler
    transform: Transform

    def __call__(self, offered: _Offered, context: BatchContext) -> _Tried:
        skeleton = self.outline.skeleton
        if not offered.is_trial:
            return _Tried(self.transform(build(skeleton, offered.fields), context), None)
        tracked = TrackedBatch(skeleton, offered.fields, self.outline.features)
        result = self.transform(tracked.batch, context)
        if tracked.kept_the_last or tracked.patch_for(result) is None:
            return _Tried(result, False)
        return _Tried(result, None if tracked.kept_the_last is None else True)


@dataclass(frozen=True)
class Learn:
    verdict: Verdict

    def __call__(self, tried: _Tried, _context: BatchContext) -> object:
        self.verdict.clean_batches += tried.is_clean is True
        self.verdict.needs_features |= tried.is_clean is False
        return tried.result


# The shortcut


class _Refusal(Enum):
    NEEDS_FEATURES = auto()
    # Its features can no longer be had, so workers must load the transform afresh.
    KEPT_A_BATCH = auto()


def with_inputs(seeds: object, context: BatchContext) -> tuple[object, SamplerInput]:
    return seeds, context.inputs


@dataclass(frozen=True)
class SampleAndTransform:
    sample: tuple[StageFunction, ...]
    as_tensors: Callable[[Sampled, SamplerInput], Sampled]
    labels: Callable[[tuple[object, ...]], Labels]
    outline: Assembler
    transform: Transform

    _featureless: ClassVar["weakref.WeakSet[Kin]"] = weakref.WeakSet()  # batches in this worker

    def __call__(
        self, given: tuple[object, SamplerInput], context: BatchContext
    ) -> tuple[Sampled, Patch] | _Refusal:
        if self._featureless:
            return _Refusal.KEPT_A_BATCH
        sampled = run_in_turn(self.sample, given[0], context)
        assert isinstance(sampled, Sampled)
        sample, _, metadata, _ = self.as_tensors(sampled, given[1])
        assert metadata is not None
        fields = self.outline.gather(sample, [], self.labels(metadata), None)
        tracked = TrackedBatch(self.outline.skeleton, fields, self.outline.features)
        self._featureless.add(tracked.kin)
        patch = None
        with contextlib.suppress(FeatureNeeded):
            patch = tracked.patch_for(self.transform(tracked.batch, context))
        del tracked
        if patch is not None and not self._featureless:
            return sampled, patch
        del patch  # It may be this that holds the batch, as after `batch.view = copy(batch)`.
        return _Refusal.KEPT_A_BATCH if self._featureless else _Refusal.NEEDS_FEATURES


@dataclass(frozen=True)
class GatherAfter:
    gather: Gather
    verdict: Verdict

    def __call__(
        self, reply: tuple[Sampled, Patch] | _Refusal, context: BatchContext
    ) -> tuple[Gathered, Patch]:
        if reply is _Refusal.KEPT_A_BATCH:
            self.verdict.has_kept_a_batch = True
            raise OutdatedPlanError
        if reply is _Refusal.NEEDS_FEATURES:
            self.verdict.needs_features = True
            raise ShortcutFailedError
        return self.gather(reply[0], context), reply[1]


@dataclass(frozen=True)
class BuildPatched:
    skeleton: Data | HeteroData

    def __call__(self, given: tuple[Gathered, Patch], _context: BatchContext) -> Data | HeteroData:
        batch = build(self.skeleton, given[0].fields)
        tracking.apply(given[1], batch)
        return batch
