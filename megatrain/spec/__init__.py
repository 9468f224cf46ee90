"""What a model is made of, described without torch."""
