"""Small models for `accelerate` and `freeze`, written as users write them."""

import torch
from torch import nn
from torch.nn import functional


def trained(model):
    """Give batch norms statistics and weights that matter."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in module.weight, module.bias, module.running_mean:
                if tensor is not None:
                    nn.init.normal_(tensor)
            if module.running_var is not None:
                nn.init.uniform_(module.running_var, 0.5, 2)
    return model.eval()


def mlp():
    layers = nn.Linear(6, 20), nn.GELU(), nn.Linear(20, 7, bias=False), nn.ReLU(), nn.Linear(7, 3)
    return nn.Sequential(*layers).eval()


def normed_mlp():
    return trained(nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.ReLU6(), nn.Linear(5, 3)))


def folding_mlp():
    layers = nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Flatten()
    return trained(nn.Sequential(*layers, *normed_mlp()))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
        )
        trained(self)

    def forward(self, x):
        return self.relu(self.norm(self.conv(x)))


class Block(Pair):
    def forward(self, x, skip=None):
        out = self.conv(x)
        out = functional.relu(self.norm(out))
        if skip is not None:
            out += skip
        return out + x


class ReadsBoth(Pair):
    def forward(self, x):
        y = self.conv(x)
        return self.norm(y) + y


class ReadsLater(Pair):
    def forward(self, x):
        y = self.conv(x)
        z = self.norm(y)
        return z + y


class CallsTwice(Pair):
    def forward(self, x):
        return self.norm(self.conv(self.conv(x)))


class NormalisesTwice(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + self.norm(x)


class Optional(Pair):
    def forward(self, x, normalise=False):
        x = self.conv(x)
        if normalise:
            x = self.norm(x)
        return x


class Conditional(Pair):
    def forward(self, x, normalise=False):
        y = self.conv(x)
        y = self.norm(y) if normalise else x
        return y


class Remembers(Pair):
    def forward(self, x):
        self.last = x
        return self.norm(self.conv(x))


class Inherits(Pair):
    def forward(self, x):
        return super().forward(x) + self.norm(self.conv(x))


class UsesAMethod(Pair):
    def features(self, x):
        return self.conv(x)

    def forward(self, x):
        return self.norm(self.conv(x)) + self.features(x)


class Taps(nn.Module):
    """Goes round its Sequential's forward, as a perceptual loss does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*Pair().children())

    def forward(self, x):
        return torch.stack([x := layer(x) for layer in self.layers])


class Shares(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Pair(), Pair()
        self.second.conv = self.first.conv

    def forward(self, x):
        return self.first(x) + self.second(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(11, 6), nn.Linear(6, 6)
        self.again, self.head = self.hidden, nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.again(self.hidden(self.embedding(ids))))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def transformer(name):
    """Return one of transformers' architectures, tiny and untrained, and inputs for it."""
    import transformers as t

    ids = torch.randint(50, (2, 7))
    if name == "bert":
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
        config = t.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
        return t.BertForTokenClassification(config).eval(), {"input_ids": ids}
    if name == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
        config = t.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
        inputs = {"input_ids": ids, "decoder_input_ids": ids}
        return t.T5ForConditionalGeneration(config).eval(), inputs
    if name == "gpt2":
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        config = t.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, **ends)
        return t.GPT2LMHeadModel(config).eval(), {"input_ids": ids}
    config = t.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    images = {"pixel_values": torch.randn(2, 3, 32, 32)}
    return trained(t.ResNetForImageClassification(config)), images
