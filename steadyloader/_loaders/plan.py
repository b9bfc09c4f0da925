"""Decides where each stage of a batch runs. docs/architecture.md has the same rules as a table."""

from typing import NamedTuple

from steadyloader._engine.stages import Place, Stage
from steadyloader._features.live_graph import LiveGraph
from steadyloader._loaders import steps
from steadyloader._loaders.config import LoaderConfig
from steadyloader._samplers.kernel_step import ReadFiles

WORKER, THREAD, CALLER = Place.WORKER, Place.THREAD, Place.CALLER
BYTES_PER_SAMPLED_NODE = 32  # its id, and the edge that found it


class _Where(NamedTuple):
    place: Place
    reason: str


def _first(*rules: tuple[object, Place, str]) -> _Where:
    """Each rule is a condition, a place and a reason. The first whose condition holds decides."""
    return next(_Where(place, reason) for condition, place, reason in rules if condition)


def plan(config: LoaderConfig, graph: LiveGraph, *, code_is_picklable: bool) -> list[Stage]:
    """Return a batch's stages, in order. It changes nothing, and starts nothing."""
    no_workers = not config.has_workers, CALLER, "there are no workers"
    filters_late = not config.filter_per_worker, CALLER, "filter_per_worker is False"
    not_picklable = not code_is_picklable, CALLER, "user code cannot be pickled"
    supervised = True, WORKER, "a worker can be timed and replaced"
    pin = [Stage("pin", steps.pin, CALLER, "pin_memory is True")] if config.pins else []

    if config.collate is not None:  # The loader's own methods then do all the other steps.
        collate = _first(no_workers, not_picklable, supervised)
        stages = [Stage("sample", config.collate, *collate, is_user_code=True)]
        if config.filter_fn is not None:
            filter_fn = steps.Transform(config.filter_fn)
            stages.append(Stage("filter", filter_fn, *_first(filters_late), is_user_code=True))
        return stages + pin

    sampler, assembler = config.sampler, graph.assembler
    sample = (
        _first(no_workers, not_picklable, supervised)
        if sampler.is_user_code
        else _first(no_workers, supervised)
    )
    sampled_here = sample.place is CALLER, *sample
    read_files = _first(sampled_here, (True, WORKER, "a stalled disk is then a supervised hang"))
    gather = _first(
        sampled_here,
        filters_late,
        (graph.edits, CALLER, "the script edits the graph between batches"),
        (True, THREAD, "the features are in the trainer, and gathering needs no GIL"),
    )
    transform = _first(
        no_workers,
        filters_late,
        not_picklable,
        (assembler.needs_calling_thread, CALLER, "there are stores, GPU tensors or gradients"),
        supervised,
    )
    has_transform = config.transform is not None
    sends_fields = has_transform and (gather.place, transform.place) == (THREAD, WORKER)
    build = _first(
        (sends_fields, WORKER, "the transform is there, and fields are less to send than a batch"),
        (True, CALLER, "it needs the GIL"),
    )

    is_user_code, expansion = sampler.is_user_code, assembler.widest_row / BYTES_PER_SAMPLED_NODE
    builder = steps.BuildInWorker(assembler.skeleton) if sends_fields else steps.Build(graph)
    stages = [
        Stage("seeds", sampler.seeds, CALLER, "the seeds are in the trainer"),
        Stage("sample", sampler.sample, *sample, is_user_code, is_instant=not is_user_code),
    ]
    if graph.file_columns:
        stages.append(Stage("read files", ReadFiles(graph.file_columns), *read_files))
    stages.append(Stage("gather", steps.Gather(config, graph), *gather, expansion=expansion))
    stages.append(Stage("build", builder, *build))
    if config.transform is not None:
        function = steps.Transform(config.transform)
        stages.append(Stage("transform", function, *transform, is_user_code=True))
    return stages + pin
