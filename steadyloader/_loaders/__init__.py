"""The classes that users see, and the plan of where each stage of their batches runs."""

from steadyloader._loaders.old_pickles import add_old_module_names

add_old_module_names()
