"""What ``python -m flux`` prints."""
