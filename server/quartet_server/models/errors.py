"""Why a model cannot be served."""


class LoadError(Exception):
    """A model cannot be served. The message is for the resource's status."""


class DamagedCheckpointError(LoadError):
    """One of a model's files is missing or broken, which a new copy of it would mend."""
