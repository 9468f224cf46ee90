"""One HTML page that compares runs. It reads only their logs and configs, and imports no torch."""
