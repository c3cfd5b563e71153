"""The few lines that flux says unasked. They go to the ``flux`` logger."""


def notify(message: str) -> None:
    import logging

    logging.getLogger("flux").warning("flux: %s", message)
