"""Writes one HTML page that compares runs. It reads only their logs and configs, and imports no torch.

`runs` reads the logs, `plots` draws the figures, and `page` chooses them and fills in the template `page.html`.
"""
