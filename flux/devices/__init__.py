"""Where programs run, and the two entry points that choose: ``compile`` and ``gpu``."""
