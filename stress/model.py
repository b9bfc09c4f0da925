"""The soak's model, for the demo and the benchmarks."""

from steadyloader._soak.trainer.model import Model as Model
