"""Serves the samples of each training step from memory-mapped shards.

A sample follows from the seed, the data and its index by arithmetic. So there is no index to build and no cursor to
save, and any rank can read any sample. Only conversations are packed first, when their source is opened.

| File | Job |
|---|---|
| `open_corpus.py` | Turns a config into a `Corpus`: opens or prepares each source, and chooses the tokenizer |
| `corpus.py` | `Corpus`, which reads training and validation samples by index |
| `reading_schedule.py` | Says which sample indices each step reads, across resumes and rollbacks |
| `sample_order.py` | Says which source and which of its samples an index stands for |
| `token_source.py` | Opens the shards behind one entry of `data.path` |
| `token_stream.py` | Reads shards as one array of tokens, and finds documents in it |
| `packing.py` | Packs whole conversations into samples |
| `samples.py` | Pads and stacks samples, with their masks |
| `validation_split.py` | Holds out documents of a source for validation |
| `tokenizer_checks.py`, `verification.py` | Refuse tokens of another tokenizer, and damaged shards |
"""
