from toolkit.settings import *  # noqa: F403
