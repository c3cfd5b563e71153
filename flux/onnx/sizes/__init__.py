"""Finding how a model's integers and tables follow the free axes, which Python does not say."""
