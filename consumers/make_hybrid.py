"""Saves a small random Falcon-H1, whose layers carry keys, values, and convolution and state-space states."""

import torch
import transformers
from questions import read_task

_ATTENTION = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_MIXER = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}


def main() -> None:
    folder = read_task("hybrid")["model"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(read_task("generation")["model"])
    tokens = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "intermediate_size": 96}
    torch.manual_seed(0)
    model = transformers.FalconH1ForCausalLM(
        transformers.FalconH1Config(**_ATTENTION, **_MIXER, **sizes, **tokens, max_position_embeddings=512)
    )
    with torch.no_grad():  # as initialised, the layers would hardly change which token is chosen
        for weight in (each for each in model.parameters() if each.ndim > 1):
            weight.normal_(0, weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main()
