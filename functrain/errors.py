"""Every error that functrain raises on purpose. Each says what was found and what to do."""

__all__ = [
    "CheckpointError",
    "CommandError",
    "ConfigError",
    "DamagedCheckpointError",
    "DataError",
    "EffectError",
    "FormatVersionError",
    "FunctrainError",
    "HistoryError",
    "InexactResume",
    "MetricError",
    "MonitorError",
    "ProgramChanged",
    "RankError",
    "ResumeWarning",
    "RunFolderError",
    "StateError",
    "TrackerError",
]


class FunctrainError(Exception):
    """The base of the errors below."""


class ConfigError(FunctrainError, ValueError):
    """An argument is wrong, or a call came in the wrong order."""


class MetricError(FunctrainError, ValueError):
    """A metric is not a single number under a name of its own."""


class MonitorError(FunctrainError, ValueError):
    """A monitor does not match the evaluation or the run that it was given."""


class StateError(FunctrainError, ValueError):
    """A value cannot be part of a `TrainState`, or a text does not hold one."""


class DataError(FunctrainError, ValueError):
    """A loader or a batch cannot be used as it is."""


class EffectError(FunctrainError):
    """A policy asked for something that cannot be done here."""


class CheckpointError(FunctrainError):
    """A checkpoint could not be written, found or loaded."""


class ProgramChanged(ConfigError, CheckpointError):
    """A run was saved by a program that differs from this one, in a way that was not accepted."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not what was committed."""


class FormatVersionError(FunctrainError):
    """A state, checkpoint or journal was written by a newer functrain."""


class RunFolderError(FunctrainError):
    """A run folder is in use, cannot be written, or cannot be resumed."""


class RankError(FunctrainError):
    """The ranks disagree, or another rank failed at shared work."""


class CommandError(FunctrainError):
    """A run has refused what it was told, and goes on as before."""


class TrackerError(FunctrainError):
    """A tracker cannot begin a new run, or cannot catch up with one."""


class HistoryError(FunctrainError, ValueError):
    """A recorded run cannot be read without guessing."""


class InexactResume(FunctrainError, AssertionError):
    """A resumed run differs from an unbroken one, after a crash or in `check_resume`."""


class ResumeWarning(UserWarning):
    """A resumed run differs from the one that was saved, and `on_change="warn"` lets it go on."""
