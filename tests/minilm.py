"""The sentence encoder that tests and benchmarks download, and inputs for it."""

import numpy as np

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def sentences(batch, length):
    """Random tokens. Every row but the first ends in padding."""
    random = np.random.default_rng(batch * length)
    lengths = [length, *random.integers(1, length + 1, batch - 1)]
    mask = (np.arange(length) < np.array(lengths)[:, None]).astype(np.int64)
    tokens = random.integers(1, 30522, (batch, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
