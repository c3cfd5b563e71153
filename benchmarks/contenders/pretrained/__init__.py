"""The tasks of the pretrained suite, for each library."""
