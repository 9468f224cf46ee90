"""Using a trained model: loading, export, evaluation and generation."""
