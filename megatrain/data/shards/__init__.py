"""Defines the files that hold tokens, and maps them into memory.

| File | Format |
|---|---|
| `megatron.py` | Megatron's .bin and .idx pair, which `prepare` writes too; `TokenShard` |
| `flat.py` | Files of tokens without an index, as nanoGPT, llm.c, OLMo and datatrove write them |
| `conversations.py` | Such a pair with a loss mask, as `prepare --chat` writes it |
| `manifest.py` | The `manifest.json` of a prepared folder, which lists its shards and their checksums |
"""
