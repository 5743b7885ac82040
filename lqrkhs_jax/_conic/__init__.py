"""A staged cone program and its interior-point method. Nothing here knows of time or of a model."""
