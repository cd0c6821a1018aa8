"""Real sentence embeddings: all-MiniLM-L6-v2 applied to a random sample of WordNet's noun definitions.

The text and its topics are from WordNet 3.0 (Princeton University), in Debian's package wordnet-base. The model is
from Sentence Transformers, in Xenova's ONNX conversion. `python -m benchmarks.sentences` fills the cache.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

NOUN_FILE = Path("/usr/share/wordnet/data.noun")
CACHE_FILE = Path.home() / ".cache" / "streamproc-benchmarks" / "sentences-1.npz"
MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCE_COUNT = 33_000
BATCH_SIZE = 64
# WordNet's lexicographer files for nouns, which are numbered from FIRST_TOPIC_NUMBER.
FIRST_TOPIC_NUMBER = 3
TOPICS = (
    *("top", "act", "animal", "artifact", "attribute", "body", "cognition", "communication", "event"),
    *("feeling", "food", "group", "location", "motive", "object", "person", "phenomenon", "plant"),
    *("possession", "process", "quantity", "relation", "shape", "state", "substance", "time"),
)


class Sentences(NamedTuple):
    """The sentences, in random order."""

    vectors: np.ndarray  # (n, 384) float32 unit vectors
    ids: np.ndarray  # (n,) WordNet's synset offsets
    topics: np.ndarray  # (n,) values of TOPICS
    texts: np.ndarray  # (n,) UTF-8 bytes


def load_sentences() -> Sentences:
    """Return the cached sentences. The first call downloads the model and embeds them, which takes minutes."""
    if not CACHE_FILE.exists():
        ids, topics, texts = zip(*_read_definitions(), strict=True)
        sentences = Sentences(_embed_texts(texts), np.array(ids), np.array(topics), np.strings.encode(texts))
        CACHE_FILE.parent.mkdir(parents=True, exist_ok=True)
        partial_file = CACHE_FILE.with_suffix(".partial.npz")
        np.savez(partial_file, **sentences._asdict())
        partial_file.replace(CACHE_FILE)
    with np.load(CACHE_FILE) as arrays:
        return Sentences(**arrays)


def _read_definitions() -> list[tuple[int, str, str]]:
    """Return the id, topic and text of SENTENCE_COUNT random synsets."""
    if not NOUN_FILE.exists():
        raise FileNotFoundError(f"{NOUN_FILE} is missing: run `apt install wordnet-base`")
    definitions = []
    for line in NOUN_FILE.read_text().splitlines():
        if not line.startswith(" "):  # the licence is indented
            fields, gloss = line.split(" | ", 1)
            offset, topic_number, _, _, word, *_ = fields.split()
            definition = gloss.split('; "')[0].strip()  # usage examples follow in quotes
            topic = TOPICS[int(topic_number) - FIRST_TOPIC_NUMBER]
            definitions.append((int(offset), topic, f"{word.replace('_', ' ')}: {definition}"))
    indices = np.random.default_rng(0).permutation(len(definitions))[:SENTENCE_COUNT]
    return [definitions[index] for index in indices]


def _embed_texts(texts: tuple[str, ...]) -> np.ndarray:
    """Return the normalised mean of each text's token embeddings."""
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    session = InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    token_lists = [list(encoding.ids) for encoding in tokenizer.compile().encode_batch(list(texts))]
    lengths = np.array(list(map(len, token_lists)))
    vectors = np.empty((len(texts), 384), np.float32)
    for length in np.unique(lengths):  # texts of equal length need no padding
        rows = np.flatnonzero(lengths == length)
        for batch in np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE)):
            tokens = np.array([token_lists[row] for row in batch])
            inputs = {
                "input_ids": tokens,
                "attention_mask": np.ones_like(tokens),
                "token_type_ids": np.zeros_like(tokens),
            }
            vectors[batch] = session.run(None, inputs)[0].mean(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    print(f"{len(load_sentences().ids):,} embeddings in {CACHE_FILE}")
