"""Decides where each stage of a batch runs. docs/architecture.md has the same rules as a table."""

from steadyloader._engine.stages import Place, Shortcut, Stage
from steadyloader._features.live_graph import LiveGraph
from steadyloader._loaders import shortcut, steps
from steadyloader._loaders.config import LoaderConfig
from steadyloader._samplers.kernel_step import ReadFiles

BYTES_PER_SAMPLED_NODE = 32  # its id, and the edge that found it
NO_WORKERS, FILTERS_LATE = "there are no workers", "filter_per_worker is False"
NEEDS_GIL = "it needs the GIL"

Where = tuple[Place, str]  # with the reason
SUPERVISED: Where = Place.WORKER, "a worker can be timed and replaced"


def _unless(usual: Where, *objections: str | None) -> Where:
    """A stage runs in its usual place, unless a reason keeps it on the calling thread."""
    return next(((Place.CALLER, reason) for reason in objections if reason), usual)


def _if(condition: object, reason: str) -> str | None:
    return reason if condition else None


def plan(config: LoaderConfig, graph: LiveGraph, *, code_is_picklable: bool) -> list[Stage]:
    """Return a batch's stages, in order. It changes nothing, and starts nothing."""
    no_workers = _if(not config.has_workers, NO_WORKERS)
    filters_late = _if(not config.filter_per_worker, FILTERS_LATE)
    not_picklable = _if(not code_is_picklable, "user code cannot be pickled")
    pin = [Stage("pin", steps.pin, Place.CALLER, "pin_memory is True")] if config.pins else []

    if config.collate is not None:
        # The batch passes through the loader's own methods. The transform is a part of `filter_fn`,
        # which is the second stage if there is one, and else a part of `collate_fn`.
        store_stays = graph.why_store_stays if config.filter_fn is None else None
        collate = _unless(SUPERVISED, no_workers, not_picklable, store_stays)
        stages = [Stage("sample", config.collate, *collate, is_user_code=True)]
        if config.filter_fn is not None:
            filter_fn = steps.Transform(config.filter_fn)
            stages.append(Stage("filter", filter_fn, Place.CALLER, FILTERS_LATE, is_user_code=True))
        return stages + pin

    sampler, assembler = config.sampler, graph.assembler
    sample = _unless(SUPERVISED, no_workers, not_picklable if sampler.is_user_code else None)
    sampled_in_trainer = _if(sample[0] is Place.CALLER, sample[1])
    read_files = _unless((Place.WORKER, "a stalled disk is a supervised hang"), sampled_in_trainer)
    gather = _unless(
        (Place.THREAD, "the features are in the trainer, and gathering needs no GIL"),
        sampled_in_trainer,
        filters_late,
        _if(graph.edits, "the script edits the graph between batches"),
    )
    transform = read_stores = _unless(
        SUPERVISED,
        no_workers,
        filters_late,
        not_picklable,
        graph.why_store_stays,
        _if(assembler.has_late_columns, "the graph has GPU tensors or gradients"),
    )

    is_ours, expansion = not sampler.is_user_code, assembler.widest_row / BYTES_PER_SAMPLED_NODE
    stages = [
        Stage("seeds", sampler.seeds, Place.CALLER, "the seeds are in the trainer"),
        Stage("sample", sampler.sample, *sample, is_user_code=not is_ours, shares_jobs=is_ours),
    ]
    if graph.file_columns:
        stages.append(Stage("read files", ReadFiles(graph.file_columns), *read_files))
    stages.append(Stage("gather", steps.Gather(config, graph), *gather, expansion=expansion))
    if assembler.stores is not None:
        in_worker = read_stores[0] is Place.WORKER
        reader = steps.ReadStores(assembler.stores) if in_worker else steps.Build(graph)
        stages.append(Stage("read stores", reader, *read_stores, is_user_code=True))
    elif config.transform is not None and (gather[0], transform[0]) == (Place.THREAD, Place.WORKER):
        reason = "the transform is there, and fields are less to send than a batch"
        stages.append(Stage("build", steps.BuildInWorker(assembler.skeleton), Place.WORKER, reason))
    else:
        stages.append(Stage("build", steps.Build(graph), Place.CALLER, NEEDS_GIL))
    if config.transform is not None:
        function = steps.Transform(config.transform)
        stages.append(Stage("transform", function, *transform, is_user_code=True))
    return stages + pin


def with_shortcut(
    stages: list[Stage], config: LoaderConfig, graph: LiveGraph
) -> tuple[list[Stage], Shortcut | None]:
    """If a worker transforms what a thread has gathered, add the way for transforms that read none
    of that. The usual stages then also find out whether this transform is one."""
    by_name = {stage.name: stage for stage in stages}
    if "build" not in by_name or by_name["build"].place is not Place.WORKER:
        return stages, None
    outline = graph.assembler.outline
    if config.sampler.is_user_code or outline is None or config.verdict.has_kept_a_batch:
        return stages, None
    assert config.transform is not None
    verdict, gather = config.verdict, steps.Gather(config, graph)
    transform, pin = steps.Transform(config.transform), stages[len(stages) - config.pins :]
    seeds, *sampling = stages[: stages.index(by_name["gather"])]
    long_way = [
        by_name["gather"]._replace(function=shortcut.Offer(gather, verdict)),
        by_name["transform"]._replace(function=shortcut.Try(outline, transform)),
        Stage("learn", shortcut.Learn(verdict), Place.CALLER, "the verdict is in the trainer"),
    ]
    sample = tuple(stage.function for stage in sampling)
    both = shortcut.SampleAndTransform(
        sample, config.sampler.as_tensors, config.labels, outline, transform
    )
    short_way = (
        seeds,
        seeds._replace(name="inputs", function=shortcut.with_inputs),
        Stage("sample and transform", both, *SUPERVISED, True, shares_jobs=len(sample) == 1),
        by_name["gather"]._replace(function=shortcut.GatherAfter(gather, verdict)),
        Stage("build", shortcut.BuildPatched(graph.assembler.skeleton), Place.CALLER, NEEDS_GIL),
        *pin,
    )
    return [seeds, *sampling, *long_way, *pin], Shortcut(short_way, verdict.allows_shortcut)
