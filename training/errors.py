"""The training error, in its own module so that the command line can catch it without slow imports."""


class DataError(ValueError):
    """The data set, recipe or run folder cannot be used as asked."""
