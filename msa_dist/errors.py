import errno

_CURES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space, or have the quota raised",
    errno.EFBIG: "raise the limit on a file's size, or use other storage",
    errno.EROFS: "name a folder that can be written",
    errno.EACCES: "check its permissions",
}


class UserError(ValueError):
    """A fault in a recipe, a data file or a checkpoint. The command line prints it without a traceback."""


def explained(error: OSError) -> str:
    """What the storage refused, and the cure if there is a usual one."""
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    return f"{cause}: {_CURES[error.errno]}" if error.errno in _CURES else cause
