"""Uses a trained model: loads it, exports it, scores it on text (`evaluation.py`), and generates (`generation.py`)."""
