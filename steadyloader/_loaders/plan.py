"""Decides where each stage of a batch runs. docs/architecture.md has the same rules as a table."""

from steadyloader._compat.torch_versions import current_device
from steadyloader._engine.stages import Place, Stage
from steadyloader._features.assemble import has_late_columns
from steadyloader._features.live_graph import LiveGraph
from steadyloader._loaders import steps
from steadyloader._loaders.config import LoaderConfig
from steadyloader._samplers.kernel_step import ReadFiles

BYTES_PER_SAMPLED_NODE = 32  # its id, and the edge that found it
NO_WORKERS, FILTERS_LATE = "there are no workers", "filter_per_worker is False"
ON_A_DEVICE = "the graph has GPU tensors or gradients"
STORE_ON_A_DEVICE = "the store holds GPU tensors or gradients"
EDITED = "the script edits the graph or its store in mid-epoch"

Where = tuple[Place, str]  # with the reason
SUPERVISED: Where = Place.WORKER, "a worker can be timed and replaced"


def _unless(usual: Where, *objections: str | None) -> Where:
    """A stage runs in its usual place, unless a reason keeps it on the calling thread."""
    return next(((Place.CALLER, reason) for reason in objections if reason), usual)


def _if(condition: object, reason: str) -> str | None:
    return reason if condition else None


def why_features_stay(config: LoaderConfig, graph: LiveGraph) -> str | None:
    """Say why workers may not read features or see a whole batch, if that is so."""
    return (
        _if(not config.has_workers, NO_WORKERS)
        or _if(not config.filter_per_worker, FILTERS_LATE)
        or _if(graph.store_needs_trainer, STORE_ON_A_DEVICE)
        or _if(has_late_columns(graph.data), ON_A_DEVICE)
    )


def workers_have_features(config: LoaderConfig, graph: LiveGraph) -> bool:
    """Workers with user code have the script's memory, so they make whole batches if they may."""
    reads_stores = isinstance(graph.data, tuple | list)
    hooks = config.transform is not None or config.collate is not None or config.has_worker_init_fn
    has_user_code = hooks or reads_stores or config.sampler.is_user_code
    return has_user_code and not why_features_stay(config, graph)


def plan(config: LoaderConfig, graph: LiveGraph, fallback: str | None = None) -> list[Stage]:
    """Return a batch's stages, in order. `fallback` is a reason to do without workers."""
    stages = _stages(config, graph, fallback)
    # PyG does not pin what `filter_fn` makes in the trainer, since that may be on a GPU already.
    is_on_cpu = config.filter_per_worker and not (
        graph.store_needs_trainer or has_late_columns(graph.data)
    )
    return [*stages, pin_stage(stages[-1])] if config.pins and is_on_cpu else stages


def pin_stage(previous: Stage) -> Stage:
    if previous.place is Place.WORKER:
        return Stage("pin", steps.Pin(current_device()), Place.THREAD, "the batch is made ahead")
    return Stage("pin", steps.Pin(None), Place.CALLER, "the batch is made at next()")


def _stages(config: LoaderConfig, graph: LiveGraph, fallback: str | None) -> list[Stage]:
    no_workers = _if(not config.has_workers, NO_WORKERS) or fallback
    features_stay, edited = why_features_stay(config, graph), _if(graph.edits, EDITED)
    sample = _unless(SUPERVISED, no_workers)

    if config.collate is not None:
        # The batch passes through the loader's own methods. The transform is a part of `filter_fn`,
        # which is the second stage if there is one, and else a part of `collate_fn`.
        if config.filter_fn is None:
            collate = _unless(sample, no_workers, features_stay, edited)
            return [Stage("sample", config.collate, *collate, is_user_code=True)]
        filter_fn = steps.Transform(config.filter_fn)
        return [
            Stage("sample", config.collate, *sample, is_user_code=True),
            Stage("filter", filter_fn, Place.CALLER, FILTERS_LATE, is_user_code=True),
        ]

    sampler, assembler = config.sampler, graph.assembler
    if sampler.is_user_code or config.has_worker_init_fn or workers_have_features(config, graph):
        seeds = sample
        gather = build = _unless(SUPERVISED, no_workers, features_stay, edited)
    else:
        seeds, build = (
            (Place.CALLER, "the seeds are in the trainer"),
            (Place.CALLER, "it needs the GIL"),
        )
        on_a_thread = Place.THREAD, "the features are in the trainer, and gathering needs no GIL"
        late = _if(not config.filter_per_worker, FILTERS_LATE)
        gather = _unless(on_a_thread, no_workers, late, edited)
    read_stores = _unless(SUPERVISED, no_workers, features_stay, edited)
    # A transform may need what `worker_init_fn` has set up, so it then stays with its worker.
    stays_after_edit = config.has_worker_init_fn and seeds[0] is Place.WORKER
    transform = _unless(SUPERVISED, no_workers, features_stay, None if stays_after_edit else edited)

    expansion = assembler.widest_row / BYTES_PER_SAMPLED_NODE
    stages = [
        Stage("seeds", sampler.seeds, *seeds),
        Stage("sample", sampler.sample, *sample, is_user_code=sampler.is_user_code),
    ]
    if graph.file_columns:
        stages.append(Stage("read files", ReadFiles(graph.file_columns), *sample))
    stages.append(Stage("gather", steps.Gather(config, graph), *gather, expansion=expansion))
    if assembler.stores is not None:
        stages.append(Stage("read stores", steps.Build(graph), *read_stores, is_user_code=True))
    else:
        stages.append(Stage("build", steps.Build(graph), *build))
    if config.transform is not None:
        function = steps.Transform(config.transform)
        stages.append(Stage("transform", function, *transform, is_user_code=True))
    return stages
