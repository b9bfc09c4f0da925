"""Which seeds are in which batch of an epoch, and how a resumed run finds its place again."""
