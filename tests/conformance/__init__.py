"""What every device must do as the CPU does. Choose one with ``pytest --device NAME``."""
