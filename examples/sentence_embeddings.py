"""Semantic search with a sentence-transformers model that is quantized as it loads."""

from sentence_transformers import SentenceTransformer

from hf_lowbit import LowBitConfig

model_kwargs = {"quantization_config": LowBitConfig("sym_int8")}
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", model_kwargs=model_kwargs)

documents = ["Interest rates rose again in March.", "The kitten is napping on a couch.", "Trains leave every hour."]
scores = model.similarity(model.encode(["Where is the cat?"]), model.encode(documents))
print(documents[scores.argmax()])
