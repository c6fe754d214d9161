"""A tokenizer for the tiny models, whose words are w0, w1 and so on."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.models import SIZES

CHAT_TEMPLATE = "{% for m in messages %}{{ 'w4' if m.role == 'user' else 'w5' }} {{ m.content }} {% endfor %}w5"


def save_tokenizer(directory, **options):
    tokenizer = Tokenizer(
        models.WordLevel({f"w{index}": index for index in range(SIZES["vocab_size"])}, unk_token="w3")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **options).save_pretrained(
        directory
    )
