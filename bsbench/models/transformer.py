"""Build a pre-norm GPT with learnt positions."""

import math

from torch import Tensor, nn
from torch.nn import functional

INITIAL_DEVIATION = 0.02


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, stream: Tensor) -> Tensor:
        """Apply attention and the MLP to a residual stream of shape [window, time, width]."""
        packed = self.query_key_value(self.attention_norm(stream)).unflatten(2, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)  # each [window, head, time, its width]
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout.p if self.training else 0.0, is_causal=True
        )
        stream = stream + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(stream)))
        return stream + self.dropout(self.mlp_out(hidden))


class Transformer(nn.Module):
    def __init__(
        self,
        tokens: int,
        context: int,
        layers: int,
        width: int,
        heads: int,
        dropout: float,
        tied: bool,
    ) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(tokens, width), nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, tokens, bias=False)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                # As in GPT-2: scale down the residual branches by the root of their number.
                additions = 2 * layers if name.endswith("_out") else 1
                nn.init.normal_(module.weight, std=INITIAL_DEVIATION / math.sqrt(additions))
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        """Return [window, time, token] logits for [window, time] tokens."""
        stream = self.embedding(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(self.dropout(stream))))
