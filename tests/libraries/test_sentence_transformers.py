import sentence_transformers
import torch

from hf_lowbit import LowBitConfig, report

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Interest rates rose again in March."]


def test_model_kwargs_quantize_and_the_saved_model_reloads(tmp_path):
    def encode(model):
        return model.encode(SENTENCES, convert_to_tensor=True)

    expected = encode(sentence_transformers.SentenceTransformer(MODEL, device="cpu"))
    options = {"quantization_config": LowBitConfig("sym_int8", balance=False)}
    model = sentence_transformers.SentenceTransformer(MODEL, device="cpu", model_kwargs=options)
    assert report(model).total_bytes < 30 << 20
    assert torch.cosine_similarity(encode(model), expected).min() > 0.998
    model.save(str(tmp_path))
    assert torch.equal(encode(sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")), encode(model))
