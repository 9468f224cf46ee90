"""Finds the raw text behind what a user types, and reads its documents.

| File | Job |
|---|---|
| `find.py` | Resolves paths, globs and dataset names to `Inputs`: an ordered list of parts |
| `parts.py` | Defines `InputPart`, the unit of reading: a file, a byte range of one, or a dataset's shard |
| `file_selection.py` | Decides which files of a folder or glob are read, and why each other one is not |
| `split_names.py` | Recognises test and validation splits by their names |
| `duplicates.py` | Finds files that hold the same documents |
| `hf_datasets.py` | Looks up and streams Hugging Face datasets |
| `readers.py`, `csv_reader.py` | Read the documents of a part |
| `chat_records.py` | Reads a record of a chat dataset as a conversation |
| `prompts.py` | Reads a file of prompts for generation |
| `format_checks.py` | Refuses files that are not what their names say |
"""
