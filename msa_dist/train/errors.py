class UserError(ValueError):
    """A fault in a recipe, a data file or a checkpoint. The command line prints it without a traceback."""
