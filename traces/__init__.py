"""An offline audit of how linkable a labelled set of location traces is. It reports totals, never a person."""


class TraceError(Exception):
    """The data or an option is invalid. The message names the cause and the remedy."""
