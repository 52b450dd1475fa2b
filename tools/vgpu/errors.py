"""The one exception that the tool raises."""


class VgpuError(Exception):
    """A bad machine or fault, a failed build, or PTX that cannot be run. The message is meant for the user."""
