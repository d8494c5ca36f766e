"""GPT-2 as a plain torch module, as an example of your own model. The trainer requires only `forward`.

To start from GPT-2's weights, run:

    pretrain run gpt2-chat model.factory=examples/gpt.py:GPT.from_pretrained \
        model.factory_args.name=openai-community/gpt2 tokenizer.pretrained=openai-community/gpt2

To start from fresh weights, for which the trainer supplies `vocab_size` and `seq_len`, run:

    pretrain run demo model.factory=examples/gpt.py:GPT model.factory_args='{width: 128, layers: 4, heads: 4}'
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.ln_1, self.ln_2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attn["c_attn"](self.ln_1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn["c_proj"](attended.transpose(1, 2).flatten(2))
        return x + self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, width: int = 768, layers: int = 12, heads: int = 12) -> None:
        super().__init__()
        # The trainer checks data.seq_len against `config.max_position_embeddings`, if there is one.
        sizes = {"vocab_size": vocab_size, "n_positions": seq_len, "n_embd": width, "n_layer": layers, "n_head": heads}
        self.config = GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)  # The tokenizer knows these.
        self.wte, self.wpe = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        # Layers in a ModuleList are compiled, recomputed and gathered under ZeRO-3 one at a time.
        self.h = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.ln_f, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.wte.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02 / (2 * layers) ** 0.5 if "c_proj" in name else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, input_ids: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """`targets[:, t]` is the token after `input_ids[:, t]`. Without targets, only the last position gets logits."""
        x = self.wte(input_ids) + self.wpe(torch.arange(input_ids.shape[1], device=input_ids.device))
        for block in self.h:
            x = block(x)
        if targets is None:
            return self.head(self.ln_f(x[:, -1:])), None
        logits = self.head(self.ln_f(x))
        return logits, F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        """Load a GPT-2 from the hub or from a folder, such as one of this module's exports."""
        source = GPT2LMHeadModel.from_pretrained(name, use_safetensors=True)
        config = source.config
        model = cls(config.vocab_size, config.n_positions, config.n_embd, config.n_layer, config.n_head)
        model.config = config
        model.load_state_dict(_transposed(source.transformer.state_dict()) | {"head.weight": source.lm_head.weight})
        return model

    def save_pretrained(self, folder: str) -> None:
        """The trainer calls this for each export, on a full copy of the module. transformers can load the result."""
        target = GPT2LMHeadModel(self.config).to(self.wte.weight.dtype)
        target.transformer.load_state_dict(_transposed(dict(self.named_parameters())))
        target.save_pretrained(folder)


def _transposed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers stores the matrices of GPT-2's blocks transposed, relative to `nn.Linear`."""
    return {name: w.T if name.startswith("h.") and w.ndim == 2 else w for name, w in weights.items()}
