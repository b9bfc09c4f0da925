LEVEL = 0


def relative():
    from . import settings

    return settings.LEVEL
