"""A local folder under the model's name comes before the Hub: the real tokenizer, with a tiny model."""

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.hub import tokenizer_folder
from tests.tokens.twins import write_jsonl

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare(folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(NAME))
    tokenizer.save_pretrained(folder / NAME)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / NAME)
    chats = [[{"role": "user", "content": f"{n} + 1?"}, {"role": "assistant", "content": f"{n + 1}"}] for n in range(4)]
    write_jsonl(folder / "chats.jsonl", [{"messages": messages} for messages in chats])
